"""`gpuq install`, `uninstall` and `doctor`."""

from typing import Annotated

from typer import Option

from gpuq.admin.driver_reading import PendingReading
from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.errors import Refused
from gpuq.home import Home
lazy from gpuq.admin.checkup import examine
lazy from gpuq.admin.installation import Installation, install_user_service, uninstall_user_service

User = Annotated[bool, Option("--user", help="Your personal queue, as a user service. Takes no root.")]


def install(
    user: User = False,
    login_defaults: Annotated[
        bool,
        Option("--login-defaults", help="Keep TensorFlow and JAX outside the queue from taking whole GPUs."),
    ] = False,
    slurm_commands: Annotated[
        bool, Option("--slurm-commands", help="Put sbatch, squeue and Slurm's other commands on everyone's PATH.")
    ] = False,
) -> None:
    """Serve every user of this machine from systemd, or upgrade. Running jobs carry on."""
    if user and (login_defaults or slurm_commands):
        option = "--login-defaults" if login_defaults else "--slurm-commands"
        raise Refused(f"{option} is for every user of the machine: leave it out, or leave out --user.")
    for line in install_user_service() if user else Installation.here().install(login_defaults, slurm_commands):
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
    if user and (stop_jobs or purge):
        raise Refused("--user removes the service alone, and your queue carries on: leave out the other options.")
    for line in uninstall_user_service() if user else Installation.here().uninstall(stop_jobs, purge):
        say(line)


def doctor(
    gpu: Annotated[
        bool, Option("--gpu", help="Also try CUDA and the caps, with small jobs where there is room.")
    ] = False,
    python: Annotated[
        str | None, Option(metavar="PATH", help="Like --gpu, for this Python's frameworks instead of those on PATH.")
    ] = None,
    json: options.Json = False,
) -> int:
    """Check this machine and its queue, and give the remedy for each finding.

    It exits with 1 if it finds a problem, and 0 after warnings alone.
    Without --gpu, it starts no daemon and changes nothing.
    """
    with PendingReading() as pending_reading:
        checkup = examine(Home.find(), pending_reading, gpu or python is not None, python)
    if json:
        print_json(checkup)
    else:
        for finding in checkup.findings:
            say(f"{finding.level:8} {finding.check:12} {finding.text}")
            if finding.remedy:
                say(f"{'':21} {finding.remedy}")
        if checkup.bug_report:
            for line in ("", "To paste into a bug report:", "", "```", *checkup.bug_report.splitlines(), "```"):
                say(line)
    return int(not checkup.healthy)
