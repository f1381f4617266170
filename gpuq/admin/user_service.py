"""A personal queue as a service of the user's own systemd. Each function yields what it has to tell."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuq.admin import units
from gpuq.admin.control import stop_daemon
from gpuq.admin.installation import start_service
from gpuq.admin.logout import lingers
from gpuq.config import read_settings
from gpuq.errors import Refused, Unavailable
from gpuq.home import Home
from gpuq.host.accounts import user_name
from gpuq.host.systemd import DAEMON_UNIT, Manager, call
from gpuq.store.program import find_server

systemctl = Manager.USER.systemctl


def install() -> Iterator[str]:
    home = Home.find()
    if home.is_lab:
        raise Refused("This machine has a lab queue, which you can use as it is: `gpuq status` shows it.")
    read_settings(home.config)
    unit = units.render("gpuq-user.service", home.folder, Path(find_server()).absolute())
    _require_manager()
    units.write(units.user_unit(), unit)
    systemctl("daemon-reload")
    systemctl("enable", DAEMON_UNIT)
    systemctl("stop", DAEMON_UNIT)
    stop_daemon(home)
    start_service(Manager.USER, Manager.USER.workers())
    yield f"Your queue in {home.folder} now runs as the user service gpuq."
    with suppress(Unavailable):
        call("loginctl", "--no-ask-password", "enable-linger", str(os.getuid()))
    if lingers():
        yield "Lingering is on, so it starts at boot and outlives your logout."
    else:
        yield (
            "Warning: the service and its jobs will stop at your last logout. Have an administrator run "
            f"`sudo loginctl enable-linger {user_name(os.getuid())}`, or undo this with `gpuq uninstall --user`."
        )


def uninstall() -> Iterator[str]:
    if not units.user_unit().exists():
        yield "gpuq is not installed as your user service."
        return
    _require_manager()
    systemctl("disable", "--now", DAEMON_UNIT)
    units.user_unit().unlink()
    systemctl("daemon-reload")
    yield "Removed your user service. Running jobs carry on, and the next gpuq command starts a daemon."


def _require_manager() -> None:
    if not Manager.USER.is_on_bus():
        raise Refused(
            "Your own systemd cannot be reached over D-Bus: log in directly rather than through su or sudo, "
            "and have `dbus-user-session` installed."
        )
