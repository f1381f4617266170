"""`gpuq wait` and `gpuq logs`, which follow a job."""

import codecs
import math
import os
import re
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Annotated

from typer import Option
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from gpuq.cli import options
from gpuq.cli.output import print_json, remark, say
from gpuq.client.connection import Client, ask
from gpuq.client.logs import open_log, read, read_until_ended, readable_job
from gpuq.client.naming import OPEN
from gpuq.client.waiting import exit_code, follow
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.states import Reason, State
from gpuq.models.views import JobView, Shown
from gpuq.protocol import Show
from gpuq.text import printable
from gpuq.ui import wording
from gpuq.units import parse_duration
lazy from gpuq.client.many_logs import ManyLogs
lazy from gpuq.client.search import complete, pages
lazy from gpuq.models.found import FoundJob
lazy from gpuq.models.search import Criteria

TIMED_OUT = 124  # the exit code that timeout(1) uses


def wait(
    jobs: options.OptionalIds = None,
    everything: Annotated[bool, Option("--all", help="All your jobs, until none is left.")] = False,
    timeout: Annotated[str | None, Option(metavar="TIME", help="Give up after this long, and exit with 124.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print nothing.")] = False,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
) -> int:
    """Wait for jobs or sweeps to end; by default, your latest.

    Exits with the job's exit code, or with that of the first of several that did not succeed.
    """
    code, deadline = 0, time.monotonic() + (math.inf if timeout is None else parse_duration(timeout, "--timeout"))
    if (everything and jobs) or jobs == ["all"]:
        raise Refused("Give either ids, or --all for all your jobs.")
    ids: Iterable[int | None] = (
        _all_own(quiet) if everything else options.resolve_ids(jobs or (), viewing=True) or [None]
    )
    for any_id in ids:
        try:
            shown = _last(follow(any_id, Home.find(), deadline - time.monotonic()), quiet)
        except TimeoutError:
            if not quiet:
                remark(f"gpuq: {any_id or 'it'} has not ended within {timeout}, and goes on.")
            return TIMED_OUT
        if json:
            print_json(shown.subject)
        elif not quiet:
            say(_ending(shown))
        sys.stdout.flush()
        code = code or exit_code(shown)
    return code


def _all_own(quiet: bool) -> Iterator[int]:
    """Goes on to the jobs that are submitted meanwhile. Inside a job, it leaves out that job and its sweep."""
    inside, waited_for = os.environ.get("GPUQ_JOB_ID", ""), set[int]()
    while True:
        with Client.start() as client:
            found = [complete(page) for page in pages(client, Criteria(mine=True, states=OPEN, whole_sweeps=True))]
            sweeps = {sweep.id for page in found for sweep in page.sweeps}
            # A job with no log is a terminal or a notebook, perhaps the very one that waits.
            ids = sweeps | {job.id for page in found for job in page.jobs if job.log and job.sweep not in sweeps}
            if inside.isdecimal() and (own := client.call(Show(id=int(inside), brief=True), Shown).job):
                ids -= {own.id, own.sweep or own.id}
        if not (ids or waited_for or quiet):
            remark("You have no job that waits or runs: `gpuq history` shows how yours have ended.")
        if not (ids := ids - waited_for):
            return
        waited_for |= ids
        yield from sorted(ids)


def _last(updates: Iterator[Shown], quiet: bool) -> Shown:
    first = next(updates)
    updates, subject = chain([first], updates), first.subject
    if subject.state is State.HELD and not quiet:
        remark(f"gpuq: nothing starts until `gpuq release {subject.id}`.")
    if first.sweep and not subject.ended_at and sys.stderr.isatty() and not quiet:
        updates = _with_progress_bar(updates)
    with _leaving_it_running(subject.id):
        return deque(updates, maxlen=1)[0]


def _with_progress_bar(updates: Iterator[Shown]) -> Iterator[Shown]:
    columns = BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("")
        for shown in updates:
            if sweep := shown.sweep:
                done = wording.ended_count(sweep)
                bar.update(task, total=sweep.size, completed=done, description=wording.progress(sweep), refresh=True)
            yield shown


def _ending(shown: Shown) -> str:
    if shown.sweep:
        return f"Sweep {shown.sweep.id} ended: {wording.progress(shown.sweep)}."
    job = shown.job
    assert job
    took = f" after {wording.run_time(job, time.time())}" if job.started_at else ""
    why = f": {job.message}" if job.reason not in (None, Reason.ERROR, Reason.CANCELLED) else ""
    return f"Job {job.id} {wording.result(job)}{took}{why}."


_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def logs(
    jobs: options.OptionalIds = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing until it ends.")] = False,
    lines: Annotated[int | None, Option("--lines", "-n", min=0, metavar="N", help="Only the last N lines.")] = None,
) -> None:
    """Print a job's output; by default, your latest's. For a sweep or several jobs, each line begins with its id."""
    ids = options.resolve_ids(jobs or (), viewing=True)
    shown = None if len(ids) > 1 else ask(Show(id=ids[0] if ids else None), Shown)
    if shown and shown.job:
        _print_one(readable_job(shown), follow, lines)
        return
    ids = (shown.subject.id,) if shown else ids
    many = ManyLogs(ids, lines, lambda text: remark(f"gpuq: {text}"))
    if not any(job.attempt for job in many.jobs):
        remark("None of these jobs has started.")
    with _leaving_it_running(" ".join(jobs or map(str, ids))):
        for job, blocks in many.read(follow):
            _write(blocks, job)


def _print_one(view: JobView, follow: bool, lines: int | None) -> None:
    if view.state.waiting and not view.attempt:
        remark(f"Job {view.id} has not started: {view.message}.")
    if view.error_log:
        remark(f"gpuq: the errors of job {view.id} go to {view.error_log}.")
    if follow and not view.ended_at:
        with _leaving_it_running(view.id):
            _write(read_until_ended(view, lines, Home.find()), view)
    elif view.attempt and (file := open_log(view)):
        with file:
            _write(read(file, lines), view)
    elif view.ended_at and (not view.attempt or view.reason in (Reason.NOT_STARTED, Reason.CANCELLED)):
        remark(f"Job {view.id} never ran: {view.message}.")
    elif view.ended_at:
        raise Refused(f"The log {view.log} has been moved or deleted: `gpuq show {view.id}` has the job's figures.")


def _write(blocks: Iterable[bytes], job: JobView | FoundJob) -> None:
    if not job.mine:
        # Someone else's output must not drive an administrator's terminal.
        texts = codecs.iterdecode(blocks, "utf-8", "backslashreplace")
        blocks = (_CONTROL.sub(lambda match: printable(match[0]), text).encode() for text in texts)
    for block in blocks:
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()


@contextmanager
def _leaving_it_running(any_id: int | str) -> Iterator[None]:
    """On Ctrl-C, says that the job still runs, since people expect that key to stop it."""
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            print(f"\ngpuq: that stopped only the watching: `gpuq cancel {any_id}` stops the work.", file=sys.stderr)
        raise
