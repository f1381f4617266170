"""Installs, upgrades and removes the lab's services, or one user's. Each step yields the lines to print."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuq.admin import units
from gpuq.admin.checkup import examine
from gpuq.admin.default_config import default_config
from gpuq.admin.driver_reading import PendingReading
from gpuq.admin.findings import Level
from gpuq.admin.trust import code_in_use, require_trusted
from gpuq.client.connection import stop_daemon
from gpuq.config import read_settings
from gpuq.daemon.serving import prepare
from gpuq.errors import Refused, Unavailable
from gpuq.execution.attempt_files import AttemptFiles, Stage
from gpuq.extras import install_advice
from gpuq.home import LAB_FOLDER, Home
from gpuq.host.accounts import user_name
from gpuq.host.systemd import DAEMON_UNIT, REDIS_UNIT, Manager, call, lingers, systemd_runs
from gpuq.slurm import site
from gpuq.store.program import find_server
from gpuq.store.server import configure
from gpuq.text import count

FIRST_WORKER_TIMEOUT_S = 60
WEB_UNIT = "gpuq-web.service"  # written, and left for the administrator to enable
SCRIPT_FOLDER = Path("/opt/gpuq")  # where scripts/install puts its environments

systemctl = Manager.SYSTEM.systemctl


class Installation:
    def __init__(self, root: Path) -> None:
        self.home = Home(root / LAB_FOLDER.relative_to("/"))
        names = DAEMON_UNIT, REDIS_UNIT, WEB_UNIT
        self.units = {name: root / units.SYSTEM_UNITS.relative_to("/") / name for name in names}
        self.logind_settings = root / "etc/systemd/logind.conf.d/gpuq.conf"
        self.login_defaults = root / "etc/profile.d/gpuq.sh"
        self.slurm_profile = root / "etc/profile.d/gpuq-slurm.sh"
        self.slurm_link = self.home.folder / site.LINK_NAME

    @classmethod
    def here(cls) -> Installation:
        if os.geteuid():
            raise Refused("The lab's services take root: run this with sudo, or add --user for a queue of your own.")
        if not systemd_runs():
            raise Refused("systemd does not run this machine: `sudo gpuq daemon start --lab` serves it without.")
        return cls(Path("/"))

    def install(self, login_defaults: bool, slurm_commands: bool = False) -> Iterator[str]:
        # scripts/install puts Redis in this folder when the distribution has none.
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(SCRIPT_FOLDER / "tools/conda/bin")])
        redis = Path(find_server()).absolute()
        self._check_first(redis)
        if slurm_commands:
            self.refuse_to_hide_slurm()
        upgrade = self.units[DAEMON_UNIT].exists()
        self.write_files(redis, login_defaults, slurm_commands)
        self._reload_systemd()
        systemctl("stop", DAEMON_UNIT, REDIS_UNIT)
        stop_daemon(self.home)  # in case it was started by hand
        earlier_workers = Manager.SYSTEM.workers()
        systemctl("enable", DAEMON_UNIT)
        start_service(Manager.SYSTEM, earlier_workers)
        yield "Upgraded gpuq; running jobs carry on." if upgrade else "Installed gpuq for every user of this machine."
        yield f"Its settings are in {self.home.config}."
        if slurm_commands:
            yield f"Slurm's commands are on everyone's PATH from their next login ({self.slurm_profile})."
        yield from self.restart_dashboard()
        if not upgrade:
            yield f"Logging out no longer deletes a user's shared memory, which jobs need ({self.logind_settings})."
            yield "Anyone with jobs left in a personal queue can finish them: `gpuq doctor` tells them how."
        with PendingReading() as pending_reading:
            checkup = examine(self.home, pending_reading)
        for finding in checkup.findings:
            if finding.level is not Level.OK:
                yield f"{finding.level.capitalize()}: {finding.text} {finding.remedy}"

    def restart_dashboard(self) -> Iterator[str]:
        """Leaves a running dashboard alone if the new one could not start."""
        if advice := install_advice("web", "The optional dashboard"):
            yield advice
        else:
            systemctl("try-restart", WEB_UNIT)

    def _check_first(self, redis: Path) -> None:
        """Makes every check that can refuse the install, before a working one is touched."""
        require_trusted(code_in_use(), readable=True)
        # Redis's folder comes first on the service's PATH, so a systemctl or busctl in it would run as root too.
        require_trusted([redis, redis.with_name("systemctl"), redis.with_name("busctl")], readable=False)
        read_settings(self.home.config)
        if not Manager.SYSTEM.is_on_bus():
            raise Refused("Workers reach systemd through D-Bus, which is not running: install `dbus`.")

    def refuse_to_hide_slurm(self) -> None:
        if real := site.real_slurm(os.get_exec_path()):
            raise Refused(
                f"{real} is a real Slurm's: leave out --slurm-commands, and let users choose with `gpuq slurm-path`."
            )

    def write_files(self, redis: Path, login_defaults: bool, slurm_commands: bool = False) -> None:
        texts = {path: units.render(name, self.home.folder, redis) for name, path in self.units.items()}
        texts[self.logind_settings] = units.template("logind.conf")
        if login_defaults or self.login_defaults.exists():
            texts[self.login_defaults] = units.template("login-defaults.sh")
        if slurm_commands or self.slurm_profile.exists():
            texts[self.slurm_profile] = units.template("slurm-commands.sh").replace("@FOLDER@", str(self.slurm_link))
        if not self.home.config.exists():
            texts[self.home.config] = default_config()
        prepare(self.home, lab=True)
        configure(self.home.redis)
        for path, text in texts.items():
            units.write(path, text)
        # Each release has its own folder, and people's shells outlive an upgrade.
        (new_link := self.slurm_link.with_suffix(".new")).unlink(missing_ok=True)
        new_link.symlink_to(site.COMMANDS)
        new_link.replace(self.slurm_link)

    def uninstall(self, stop_jobs: bool, purge: bool) -> Iterator[str]:
        if not (self.units[DAEMON_UNIT].exists() or self.home.is_lab or (purge and self.home.folder.exists())):
            yield "gpuq is not installed for the lab."
            return
        if (running := self.running_jobs()) and not stop_jobs:
            raise Refused(
                f"{count(running, 'job')} still running: run `gpuq drain` and wait, or add --stop-jobs to stop them."
            )
        for name in (WEB_UNIT, DAEMON_UNIT):
            if self.units[name].exists():
                systemctl("disable", "--now", name)
        stop_daemon(self.home)
        if workers := Manager.SYSTEM.workers():
            with suppress(Unavailable):  # an idle worker may have exited already
                systemctl("stop", *workers)
        if left := self.running_jobs():
            raise Unavailable(f"{count(left, 'job')} started outside systemd still running: wait, and run this again.")
        if self.units[REDIS_UNIT].exists():
            systemctl("stop", REDIS_UNIT)
        self.remove_files(purge)
        self._reload_systemd()
        stopped = f", and stopped {count(running, 'job')}" if running else ""
        yield f"Removed gpuq's services{stopped}."
        if not purge:
            yield f"The history, waiting jobs and settings stay in {self.home.folder}: --purge deletes them."
        if Path(sys.prefix).is_relative_to(SCRIPT_FOLDER):
            yield f"To remove the program too: sudo rm -r {SCRIPT_FOLDER} /usr/local/bin/gpuq"

    def running_jobs(self) -> int:
        """Counts from the attempt files, so that it works while the daemon is down."""
        claims = AttemptFiles(self.home.attempts).claims().values() if self.home.attempts.exists() else ()
        return sum(
            any(process and process.alive for process in (claim.worker, claim.leader))
            for claim in claims
            if claim.stage is not Stage.ENDED
        )

    def remove_files(self, purge: bool) -> None:
        # Without the marker, commands go back to personal queues.
        added = self.logind_settings, self.login_defaults, self.slurm_profile, self.slurm_link
        for path in (*self.units.values(), *added, self.home.lab_marker):
            path.unlink(missing_ok=True)
        if purge and self.home.folder.exists():
            shutil.rmtree(self.home.folder)

    def _reload_systemd(self) -> None:
        systemctl("daemon-reload")
        # SIGHUP, because older versions of logind refuse `reload`, and a restart ends desktop sessions.
        if Manager.SYSTEM.is_active("systemd-logind.service"):
            systemctl("kill", "--signal=HUP", "systemd-logind.service")


def start_service(manager: Manager, earlier_workers: list[str]) -> None:
    """Returns once the daemon answers, and a new worker has got its scope."""
    journal = f"`journalctl {'--user ' if manager is Manager.USER else ''}-u gpuq -e`"
    try:
        manager.systemctl("start", DAEMON_UNIT)
    except Unavailable:
        raise Unavailable(f"The service is installed but does not start: {journal} says why.") from None
    deadline = time.monotonic() + FIRST_WORKER_TIMEOUT_S
    while not set(manager.workers()).difference(earlier_workers):
        if time.monotonic() > deadline:
            raise Unavailable(f"The service runs, but its workers get no scope, so no job starts: {journal} says why.")
        time.sleep(0.1)


def install_user_service() -> Iterator[str]:
    home = Home.find()
    if home.is_lab:
        raise Refused("This machine has a lab queue, which you can use as it is: `gpuq status` shows it.")
    read_settings(home.config)
    unit = units.render("gpuq-user.service", home.folder, Path(find_server()).absolute())
    _require_user_manager()
    units.write(units.user_unit(), unit)
    Manager.USER.systemctl("daemon-reload")
    Manager.USER.systemctl("enable", DAEMON_UNIT)
    Manager.USER.systemctl("stop", DAEMON_UNIT)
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


def uninstall_user_service() -> Iterator[str]:
    if not units.user_unit().exists():
        yield "gpuq is not installed as your user service."
        return
    _require_user_manager()
    Manager.USER.systemctl("disable", "--now", DAEMON_UNIT)
    units.user_unit().unlink()
    Manager.USER.systemctl("daemon-reload")
    yield "Removed your user service. Running jobs carry on, and the next gpuq command starts a daemon."


def _require_user_manager() -> None:
    if not Manager.USER.is_on_bus():
        raise Refused(
            "Your own systemd cannot be reached over D-Bus: log in directly rather than through su or sudo, "
            "and have `dbus-user-session` installed."
        )
