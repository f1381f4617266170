"""`gpuq wait`."""

import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.client.waiting import exit_code, follow
from gpuq.display import wording
from gpuq.home import Home
from gpuq.records.states import Reason
from gpuq.records.views import Shown


def wait(
    jobs: options.OptionalIds = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print nothing.")] = False,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each.")] = False,
) -> int:
    """Wait for jobs or sweeps to end; by default, your latest.

    Exits with the job's exit code, or with that of the first of several that did not succeed.
    """
    code = 0
    ids: Sequence[int | None] = jobs or [None]
    for any_id in ids:
        updates: Iterator[Shown] = follow(any_id, Home.find())
        first = next(updates)
        updates = chain([first], updates)
        if first.sweep and not first.sweep.ended_at and sys.stderr.isatty() and not quiet:
            updates = _with_progress_bar(updates)
        (shown,) = deque(updates, maxlen=1)
        if json:
            print_json(shown.subject)
        elif not quiet:
            say(_ending(shown))
        sys.stdout.flush()
        code = code or exit_code(shown)
    return code


def _with_progress_bar(updates: Iterator[Shown]) -> Iterator[Shown]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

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
