"""`gpuq install` and `gpuq uninstall`."""

from typing import Annotated

from typer import Option

from gpuq.cli.output import say
from gpuq.errors import Refused

User = Annotated[bool, Option("--user", help="Your personal queue, as a user service. Takes no root.")]


def install(
    user: User = False,
    login_defaults: Annotated[
        bool,
        Option("--login-defaults", help="Keep TensorFlow and JAX outside the queue from taking whole GPUs."),
    ] = False,
) -> None:
    """Serve every user of this machine from systemd, or upgrade. Running jobs carry on."""
    from gpuq.admin import installation, user_service

    if user and login_defaults:
        raise Refused("--login-defaults is for every user of the machine: leave it out, or leave out --user.")
    for line in user_service.install() if user else installation.Installation.here().install(login_defaults):
        say(line)


def uninstall(
    user: User = False,
    stop_jobs: Annotated[
        bool, Option("--stop-jobs", help="Stop running jobs, as a shutdown does, rather than refuse.")
    ] = False,
    purge: Annotated[
        bool, Option("--purge", help="Also delete the history, the waiting jobs and the configuration.")
    ] = False,
) -> None:
    """Remove the services. The history and the configuration are kept."""
    from gpuq.admin import installation, user_service

    if user and (stop_jobs or purge):
        raise Refused("--user removes the service alone, and your queue carries on: leave out the other options.")
    for line in user_service.uninstall() if user else installation.Installation.here().uninstall(stop_jobs, purge):
        say(line)
