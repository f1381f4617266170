"""`gpuq daemon start`, `stop` and `run`."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from gpuq.cli.output import say
from gpuq.client.connection import Client, NotRunning, daemon_command, start_daemon
from gpuq.errors import Unavailable
from gpuq.home import LAB_FOLDER, Home
from gpuq.lab import units
from gpuq.lab.control import manager_of, stop_daemon
from gpuq.machine.systemd import DAEMON_UNIT

daemon = typer.Typer(help="Start or stop the daemon. Any command starts a personal one.", no_args_is_help=True)

Lab = Annotated[bool, typer.Option("--lab", help="Serve every user of this machine. Takes root.")]


def _home(lab: bool) -> Home:
    return Home(LAB_FOLDER) if lab and not os.environ.get("GPUQ_HOME") else Home.find()


def _offer_config(home: Home) -> None:
    """After the start, by which the daemon has made the folder and found it safe."""
    from gpuq.lab.default_config import default_config

    if not os.path.lexists(home.config):
        with suppress(OSError):  # the file sets nothing, so a full disk need not fail the start
            units.write(home.config, default_config())


@daemon.command()
def start(lab: Lab = False) -> None:
    """Start the daemon in the background, unless it runs."""
    home = _home(lab)
    try:
        with Client(home) as client:
            if lab and not home.is_lab:
                raise Unavailable(f"A personal daemon serves {home.folder}: run `gpuq daemon stop` first.")
            say(f"The daemon is already running (pid {client.pid}) in {home.folder}.")
    except NotRunning:
        manager = manager_of(home)
        if manager and home.is_lab and os.geteuid():
            raise
        if manager:
            manager.systemctl("start", DAEMON_UNIT)
        else:
            start_daemon(home, lab)
            if lab:
                _offer_config(home)
        with Client(home) as client:
            say(f"Started the daemon (pid {client.pid}) in {home.folder}.")


@daemon.command()
def stop() -> None:
    """Stop the daemon. Running jobs carry on, and waiting ones are kept."""
    say(stop_daemon(Home.find()) or "The daemon is not running.")


@daemon.command()
def run(lab: Lab = False) -> None:
    """Run the daemon in the foreground, as a service manager does."""
    command = [*daemon_command(_home(lab), lab), "--foreground"]
    os.chdir("/")
    os.execv(command[0], command)
