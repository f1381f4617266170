"""`gpuq wait`."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated

from typer import Option
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from gpuq.cli import options
from gpuq.cli.output import leaving_it_running, print_json, remark, say
from gpuq.client.waiting import exit_code, follow
from gpuq.home import Home
from gpuq.models.states import Reason, State
from gpuq.models.views import Shown
from gpuq.ui import wording
from gpuq.units import parse_duration, parse_ids

TIMED_OUT = 124  # the exit code that timeout(1) uses


def wait(
    jobs: options.OptionalIds = None,
    timeout: Annotated[str | None, Option(metavar="TIME", help="Give up after this long, and exit with 124.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print nothing.")] = False,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
) -> int:
    """Wait for jobs or sweeps to end; by default, your latest.

    Exits with the job's exit code, or with that of the first of several that did not succeed.
    """
    code, deadline = 0, time.monotonic() + (math.inf if timeout is None else parse_duration(timeout, "--timeout"))
    ids: Sequence[int | None] = parse_ids(jobs or ()) or [None]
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


def _last(updates: Iterator[Shown], quiet: bool) -> Shown:
    first = next(updates)
    updates, subject = chain([first], updates), first.subject
    if subject.state is State.HELD and not quiet:
        remark(f"gpuq: nothing starts until `gpuq release {subject.id}`.")
    if first.sweep and not subject.ended_at and sys.stderr.isatty() and not quiet:
        updates = _with_progress_bar(updates)
    with leaving_it_running(subject.id):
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
