"""`gpuq logs`."""

import codecs
import re
import sys
from collections.abc import Iterable
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import leaving_it_running, remark
from gpuq.client.connection import ask
from gpuq.client.logs import open_log, read, read_until_ended, readable_job
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.states import Reason
from gpuq.models.views import JobView, Shown
from gpuq.protocol import Show
from gpuq.text import printable

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def logs(
    job: options.LatestId = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
    lines: Annotated[int | None, Option("--lines", "-n", min=0, metavar="N", help="Only the last N lines.")] = None,
) -> None:
    """Print a job's output."""
    view = readable_job(ask(Show(id=job), Shown))
    if view.state.waiting and not view.attempt:
        remark(f"Job {view.id} has not started: {view.message}.")
    if view.error_log:
        remark(f"gpuq: the errors of job {view.id} go to {view.error_log}.")
    if follow and not view.ended_at:
        with leaving_it_running(view.id):
            _write(read_until_ended(view, lines, Home.find()), view)
    elif view.attempt and (file := open_log(view)):
        with file:
            _write(read(file, lines), view)
    elif view.ended_at and (not view.attempt or view.reason in (Reason.NOT_STARTED, Reason.CANCELLED)):
        remark(f"Job {view.id} never ran: {view.message}.")
    elif view.ended_at:
        raise Refused(f"The log {view.log} has been moved or deleted: `gpuq show {view.id}` has the job's figures.")


def _write(blocks: Iterable[bytes], job: JobView) -> None:
    if not job.mine:
        # Someone else's output must not drive an administrator's terminal.
        texts = codecs.iterdecode(blocks, "utf-8", "backslashreplace")
        blocks = (_CONTROL.sub(lambda match: printable(match[0]), text).encode() for text in texts)
    for block in blocks:
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()
