"""`gpuq submit`."""

import shlex
import sys
from typing import Annotated

from typer import Argument, Option

from gpuq.cli import options
from gpuq.cli.output import print_json, remark, say
from gpuq.errors import Refused
from gpuq.models.spec import MANY_JOBS, JobSpec, Use
from gpuq.models.states import State
from gpuq.protocol import Submitted
from gpuq.submission.command import Draft, current_environment
from gpuq.submission.submit import submit_draft
from gpuq.submission.sweeps import parse_array, parse_sweeps, read_commands
from gpuq.text import count, name_gpus, sooner_with_limit
lazy from gpuq.cli.wait import wait as wait_for
lazy from gpuq.submission.reading import as_read, describe_reading


@options.job_options(Use.SUBMIT)
def submit(
    spec: JobSpec,
    command: Annotated[list[str] | None, Argument(metavar="COMMAND...", help="What to run, or a Slurm script.")] = None,
    sweep: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUES",
            help="A job for each value of {NAME}: 0.1,0.01 or 1..5.",
            rich_help_panel=MANY_JOBS,
        ),
    ] = None,
    array: Annotated[
        str | None,
        Option(metavar="RANGE", help="A job for each {index}, such as 0-99.", rich_help_panel=MANY_JOBS),
    ] = None,
    file: Annotated[
        str | None,
        Option("--file", metavar="FILE", help="A job for each line; - is stdin.", rich_help_panel=MANY_JOBS),
    ] = None,
    wait: Annotated[bool, Option("--wait", help="Wait for its end, and exit with its exit code.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the commands, and queue nothing.")] = False,
    quiet: options.QuietId = False,
    json: options.Json = False,
) -> int:
    """Queue a command. gpuq's options go before it.

    With no --mem or --gpus, the job gets one whole GPU.

    \b
    gpuq submit --mem 8G python train.py --epochs 90
    gpuq submit --gpus 4 --time 2d torchrun --nproc-per-node 4 train.py
    gpuq submit --mem auto --sweep lr=0.1,0.01 python train.py --lr {lr}
    gpuq submit --snapshot --notify python train.py
    gpuq submit job.sbatch
    """
    if bool(command) == (file is not None):
        raise Refused("Give either a command or --file: for example, gpuq submit --mem 8G python train.py")
    commands = () if file is None else _read_file(file)
    draft = Draft(
        argv=tuple(command or commands[0]),
        spec=spec,
        environment=current_environment(),
        parameters=parse_sweeps(sweep or ()),
        array=None if array is None else parse_array(array),
        commands=commands,
        dry_run=dry_run,
        wait=wait,
    )
    submitted, grid = submit_draft(draft)
    for text in draft.warnings:
        remark(f"gpuq: {text}")
    if not dry_run:
        report_submitted(submitted, quiet, json)
        sys.stdout.flush()
        return wait_for([str(submitted.id)], quiet=quiet or json) if draft.wait else 0
    would_run = [grid.argv_at(position, draft.argv) for position in range(grid.size)] if grid else [draft.argv]
    if json:
        print_json(submitted, commands=would_run, **as_read(draft))
        return 0
    if draft.lines or draft.batch:
        remark(describe_reading(draft))
    for argv in would_run:
        say(shlex.join(argv))
    remark(f"{count(len(would_run), 'job')} would be queued.")
    return 0


def _read_file(name: str) -> tuple[tuple[str, ...], ...]:
    try:
        with open(sys.stdin.fileno() if name == "-" else name, encoding="utf-8-sig", errors="surrogateescape") as file:
            return read_commands(file, "The input" if name == "-" else name)
    except OSError as error:
        raise Refused(f"--file {name} cannot be read ({error.strerror}): check its path.") from None


def report_submitted(submitted: Submitted, quiet: bool, json: bool, prefix: str = "") -> None:
    if json:
        print_json(submitted)
    elif quiet:
        print(*(each.id for each in (submitted, *submitted.dependents.values())), sep="\n")
    else:
        say(prefix + _describe(submitted))
        for old_id, dependent in submitted.dependents.items():
            say(f"In place of {old_id}: {_describe(dependent)}")


def _describe(submitted: Submitted) -> str:
    assert submitted.id
    subject = f"Job {submitted.id}"
    if size := submitted.size:
        subject = f"Sweep {submitted.id} ({count(size, 'job')}, from id {submitted.id + 1})"
    if submitted.gpus is not None:
        where = f"on {name_gpus(submitted.gpus)}" if submitted.gpus else "with no GPU"
        if submitted.host:
            where = f"{where} of {submitted.host}" if submitted.gpus else f"on {submitted.host}, {where}"
        return f"{subject} started {where}. Follow it with `gpuq logs -f {submitted.id}`."
    if submitted.state is State.QUEUED:
        return f"{subject} is queued: {submitted.message}.{sooner_with_limit(submitted.id, submitted.instead)}"
    if submitted.state is State.HELD:
        return f"{subject} is held until `gpuq release {submitted.id}`."
    if submitted.state is State.CANCELLED:
        return f"{subject} was cancelled: {submitted.message}."
    return f"{subject} started. Follow it with `gpuq wait {submitted.id}`."
