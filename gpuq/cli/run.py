"""`gpuq run`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from gpuq.cli import options
from gpuq.cli.output import remark
from gpuq.client.attachment import Attachment
from gpuq.errors import GpuqError
from gpuq.execution.code import named_files, watch
from gpuq.execution.foreground import die_of_signal, run_in_foreground
from gpuq.home import Home
from gpuq.models.spec import JobSpec, Use
from gpuq.models.states import Reason, State
from gpuq.models.views import JobView
from gpuq.protocol import Submit
from gpuq.submission.command import Draft, capture, check_programs
from gpuq.submission.mistakes import container_mistakes
from gpuq.text import name_gpus
from gpuq.ui import wording

NOT_RUN = 126


@options.job_options(Use.RUN)
def run(
    spec: JobSpec,
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="What to run.")],
    no_wait: Annotated[bool, Option("--no-wait", help="Fail at once if there is no room.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Say nothing, unless gpuq stops the command.")] = False,
) -> int:
    """Wait for a GPU, then run a command in this terminal.

    \b
    gpuq run --mem 4G python debug.py
    gpuq run --mem 8G --time 4h jupyter lab
    """
    check_programs(command)
    captured = capture(command, None, Home.find())
    watched = tuple(watch(captured.folder, named_files(command)))
    request = Submit.from_spec(spec, captured.but(attached="terminal", watched=watched), environment={})
    for warning in container_mistakes(Draft(argv=tuple(command), spec=spec, environment={}), captured):
        remark(f"gpuq: {warning}")
    return run_attached(request, command, not no_wait, quiet)


def run_attached(request: Submit, argv: Sequence[str], wait: bool, quiet: bool) -> int:
    def on_waiting(job_id: int, why: str) -> None:
        if not quiet:
            remark(f"gpuq: job {job_id} waits: {why}")

    attachment = Attachment(request, wait, on_waiting)
    verbose = sys.stderr.isatty() and not quiet
    if verbose:
        remark(f"gpuq: job {attachment.id} runs here, on {name_gpus(attachment.gpus)}")
    code, stopped = NOT_RUN, False
    try:
        code = run_in_foreground(argv, attachment.environment)
    finally:
        with suppress(OSError):  # the terminal may have hung up
            stopped = _report(attachment, code, verbose)
    if code < 0:
        die_of_signal(-code)
    # A command that exits with 0 at its time limit or a cancel has still not finished.
    return code or int(stopped)


def _report(attachment: Attachment, code: int, verbose: bool) -> bool:
    """Returns whether gpuq stopped the job."""
    try:
        job = attachment.detach(code)
    except GpuqError as error:
        remark(f"gpuq: the exit code of job {attachment.id} was not recorded. {error}")
        return False
    # One that is being stopped has only a message until its last process is gone.
    if (stopped := job.reason not in (None, Reason.ERROR) or bool(job.message and not job.ended_at)) or (
        job.message and job.state is State.SUCCEEDED
    ):
        remark(f"gpuq: job {job.id}: {job.message}")
    elif verbose:
        remark(f"gpuq: job {job.id} {_ending(job)}")
    return stopped


def _ending(job: JobView) -> str:
    if not job.ended_at:
        return f"left processes running, and keeps its place until they end or `gpuq cancel {job.id}`"
    peak = f"; peak {wording.memory(job)}" if job.gpus and job.peak_mem_mib else ""
    return f"{wording.result(job)} after {wording.run_time(job, job.ended_at)}{peak}"
