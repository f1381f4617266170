"""`gpuq daemon start`, `stop`, `restart`, `status` and `run`."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from gpuq.admin import units
from gpuq.admin.control import check_code, manager_of
from gpuq.cli.commands import Command, Group
from gpuq.cli.output import remark, say
from gpuq.client.connection import Client, NotRunning, daemon_command, start_daemon, stop_daemon
from gpuq.errors import Refused, Unavailable
from gpuq.home import LAB_FOLDER, Home
from gpuq.host.systemd import DAEMON_UNIT, Manager
from gpuq.store.program import find_server
lazy from gpuq.admin.default_config import default_config
lazy from gpuq.config import read_settings

daemon = typer.Typer(
    cls=Group, help="Start, stop or restart the daemon. Any command starts a personal one.", no_args_is_help=True
)

Lab = Annotated[bool, typer.Option("--lab", help="Serve every user of this machine. Takes root.")]


def _home(lab: bool) -> Home:
    return Home(LAB_FOLDER) if lab and not os.environ.get("GPUQ_HOME") else Home.find()


def _write_default_config(home: Home) -> None:
    """Call this after the daemon has started, since the daemon creates the folder and checks that it is safe."""
    if not os.path.lexists(home.config):
        with suppress(OSError):  # the file sets nothing, so a full disk need not fail the start
            units.write(home.config, default_config())


def _start(home: Home, lab: bool, manager: Manager | None) -> int:
    """Returns the daemon's pid."""
    if manager:
        manager.systemctl("start", DAEMON_UNIT)
    else:
        start_daemon(home, lab)
        if lab:
            _write_default_config(home)
    with Client(home) as client:
        return client.pid


def _warn_of_other_code(home: Home) -> None:
    if finding := check_code(home):
        remark(f"{finding.text} {finding.remedy}")


@daemon.command(cls=Command)
def start(lab: Lab = False) -> None:
    """Start the daemon in the background, unless it runs."""
    home = _home(lab)
    try:
        with Client(home) as client:
            if lab and not home.is_lab:
                raise Unavailable(f"A personal daemon serves {home.folder}: run `gpuq daemon stop` first.")
            say(f"The daemon is already running (pid {client.pid}) in {home.folder}.")
        _warn_of_other_code(home)
    except NotRunning:
        manager = manager_of(home)
        if manager and home.is_lab and os.geteuid():
            raise
        say(f"Started the daemon (pid {_start(home, lab, manager)}) in {home.folder}.")


@daemon.command(cls=Command)
def stop() -> None:
    """Stop the daemon. Running jobs carry on, and waiting ones are kept."""
    say(stop_daemon(Home.find()) or "The daemon is not running.")


@daemon.command(cls=Command)
def restart() -> None:
    """Stop the daemon and start it again, as after an upgrade. Running jobs carry on."""
    home = Home.find()
    manager = manager_of(home)
    _check_that_it_would_start(home, manager)
    if manager:
        manager.systemctl("stop", DAEMON_UNIT)
    stop_daemon(home)  # in case it was started by hand
    say(f"Restarted the daemon (pid {_start(home, home.is_lab, manager)}) in {home.folder}; running jobs carry on.")
    _warn_of_other_code(home)


def _check_that_it_would_start(home: Home, manager: Manager | None) -> None:
    if home.is_lab and os.geteuid():
        raise Refused("Starting the lab's daemon takes root: run this with sudo.")
    read_settings(home.config)
    if not manager:
        find_server()
        if "GPUQ_JOB_ID" in os.environ:
            raise Refused("A daemon that is started inside a job would end with it: run this outside the job.")


@daemon.command(cls=Command, hidden=True)
def status() -> None:
    """Say whether the daemon runs, and exit with 1 if not. `gpuq doctor` checks much more."""
    home = Home.find()
    with Client(home) as client:
        say(f"The daemon is running (pid {client.pid}) in {home.folder}; `gpuq doctor` checks its health.")
    _warn_of_other_code(home)


@daemon.command(cls=Command)
def run(lab: Lab = False) -> None:
    """Run the daemon in the foreground, as a service manager does."""
    command = [*daemon_command(_home(lab), lab), "--foreground"]
    os.chdir("/")
    os.execv(command[0], command)
