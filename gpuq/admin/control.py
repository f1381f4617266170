"""Finds which systemd manages a daemon, if any, and stops a daemon however it was started."""

import os
import signal
import time
from contextlib import suppress

from gpuq.admin.findings import Finding, warning
from gpuq.admin.units import SYSTEM_UNITS, user_unit
from gpuq.client.connection import Client, NotRunning
from gpuq.errors import Unavailable
from gpuq.home import Home
from gpuq.host.processes import owner_of, read_process
from gpuq.host.systemd import DAEMON_UNIT, Manager, systemd_runs
from gpuq.protocol import OTHER_VERSION, Message, Shutdown
from gpuq.store import code_stamp

STOP_TIMEOUT_S = 30


def manager_of(home: Home) -> Manager | None:
    """Returns the systemd, the system's or the user's, that has a unit for this home."""
    if systemd_runs():
        for manager in Manager:
            with suppress(OSError, RuntimeError):  # RuntimeError: the account has no home folder
                unit = SYSTEM_UNITS / DAEMON_UNIT if manager is Manager.SYSTEM else user_unit()
                if f'gpuq.daemon "{home.folder}"' in unit.read_text():
                    return manager
    return None


def check_code(home: Home) -> Finding | None:
    """Warns if the running daemon was started from other code than this process."""
    if code_stamp.matches(home):
        return None
    # A unit names its own Python, which need not be this one.
    commands = {Manager.SYSTEM: "install", Manager.USER: "install --user", None: "daemon restart"}
    command = f"{'sudo ' * home.is_lab}gpuq {commands[manager_of(home)]}"
    text = "The daemon runs other code than this gpuq."
    return warning("code", text, f"If gpuq was upgraded, run `{command}`; running jobs carry on.")


def stop_daemon(home: Home) -> str | None:
    """Returns the daemon's reply, or None if it was not running."""
    try:
        client = Client(home)
    except NotRunning:
        return None
    with client:
        process = read_process(client.pid)
        try:
            reply = client.call(Shutdown(), Message).text
        except Unavailable as error:
            if str(error) != OTHER_VERSION or not process or os.geteuid() not in (0, owner_of(client.pid)):
                raise
            process.id.signal(signal.SIGTERM)  # an upgrade must stop a daemon that speaks another protocol
            reply = "Stopped the daemon."
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while process and process.id.alive:
        if time.monotonic() > deadline:
            raise Unavailable(f"The daemon does not stop: `kill -9 {client.pid}` is safe, and loses no job.")
        time.sleep(0.005)
    return reply
