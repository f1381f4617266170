"""`gpuq history`."""

import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated
lazy import json as json_format
lazy import shlex
lazy from concurrent.futures import ThreadPoolExecutor
lazy from datetime import UTC, datetime

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import remark, say
from gpuq.cli.tabular import check_format, print_csv, print_table
from gpuq.client.connection import Client
from gpuq.client.history import parse_criteria
from gpuq.client.search import pages
from gpuq.errors import Refused
from gpuq.models.found import Found, FoundJob
from gpuq.models.search import Criteria
from gpuq.text import count
from gpuq.ui import wording

DEFAULT_ROWS = 30
# What the other columns of the table usually take, and the least that is left for a name.
OTHER_COLUMNS, SHORTEST_NAME = 66, 20
CSV_COLUMNS = (
    *("id", "user", "name", "state", "reason", "exit_code", "submitted", "started", "ended", "run_s"),
    *("host", "gpus", "reserved_mib", "peak_mem_mib", "sweep", "folder", "command", "log"),
)


def history(
    name: Annotated[list[str] | None, Option(metavar="TEXT", help="With this name; * and ? are wildcards.")] = None,
    user: options.User = None,
    state: Annotated[
        list[str] | None, Option(metavar="LIST", help="Such as failed, running, waiting, ended or timeout.")
    ] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Not ended by then: 3d, yesterday, 2027-03-01.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Submitted by then.")] = None,
    folder: Annotated[str | None, Option(metavar="PATH", help="Your jobs that ran in or under this folder.")] = None,
    sweep: Annotated[str | None, Option(metavar="ID", help="The jobs of this sweep.")] = None,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=1, metavar="N", help=f"The newest N; by default, {DEFAULT_ROWS}.")
    ] = None,
    everything: Annotated[bool, Option("--all", "-a", help="Every job that matches.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print a row for each job.")] = False,
    json: options.Json = False,
) -> int:
    """Find jobs, whether they wait, run or have ended. The newest come first.

    \b
    gpuq history --name 'resnet*' --state failed --since 7d
    gpuq history --folder . --all --csv > runs.csv
    """
    check_format(csv, json)
    if limit and everything:
        raise Refused("--limit and --all disagree: give one.")
    criteria = parse_criteria(name or (), () if user is None else (user,), state or (), since, until, folder, sweep)
    most, silent = None if everything else limit or DEFAULT_ROWS, set[str]()

    def jobs_on(found: Iterable[Found]) -> Iterator[FoundJob]:
        for page in found:
            silent.update(page.silent_hosts)
            yield from page.jobs

    with Client.start() as client:
        first = next(found := pages(client, criteria, most))
        total = first.total or 0
        jobs = jobs_on(_ahead(first, found) if len(first.ids) < min(total, most or total) else [first])
        if json:
            _print_json(jobs, total)
        elif csv:
            print_csv(CSV_COLUMNS, map(_csv_row, jobs))
        elif first.jobs:
            _print_table(list(jobs))
        else:
            silent.update(first.silent_hosts)
            say(wording.NO_JOBS if criteria == Criteria() else "No job matches.")
    sys.stdout.flush()
    if most and total > most and not limit:
        remark(f"The newest {most} of {count(total, 'job')}: --all lists them all.")
    if silent:
        remark(f"gpuq: no word from {', '.join(sorted(silent))}: the jobs there are left out.")
    return int(bool(silent))


def _ahead(page: Found | None, later: Iterator[Found]) -> Iterator[Found]:
    """Fetches each page while the one before it is printed."""
    with ThreadPoolExecutor(1) as thread:
        while page:
            fetching = thread.submit(lambda: next(later, None))
            yield page
            page = fetching.result()


def _print_json(jobs: Iterable[FoundJob], total: int) -> None:
    """Job by job, so that a long history is never all in memory."""
    sys.stdout.write(f'{{"total": {total}, "jobs": [')
    for place, job in enumerate(jobs):
        sys.stdout.write(", " * bool(place) + _as_json(job))
    print("]}")


def _as_json(job: FoundJob) -> str:
    try:
        return job.model_dump_json(ensure_ascii=True)
    except ValueError:  # only the slower json module carries arguments and paths that are not UTF-8
        return json_format.dumps(job.model_dump(), separators=(",", ":"))


def _csv_row(job: FoundJob) -> tuple[object, ...]:
    # In UTC, since pandas cannot parse a column whose offset changes with summer time.
    moments = (job.submitted_at, job.started_at, job.ended_at)
    times = (at and datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds") for at in moments)
    return (
        *(job.id, job.user, job.name, job.state, job.reason, job.exit_code, *times, job.run_s(time.time())),
        *(job.host, " ".join(map(str, job.gpus)), job.reserved_mib, job.peak_mem_mib, job.sweep),
        *(job.folder, job.argv and shlex.join(job.argv), job.log),
    )


def _print_table(jobs: list[FoundJob]) -> None:
    now = time.time()
    longest = max(SHORTEST_NAME, shutil.get_terminal_size().columns - OTHER_COLUMNS) if sys.stdout.isatty() else 100
    this_year = time.strftime("%Y-")
    rows = (
        (
            *(job.id, job.user, _shortened(job.name, longest), wording.clock(job.submitted_at).removeprefix(this_year)),
            *(wording.run_time(job, now), "-" if job.peak_mem_mib is None else wording.size(job.peak_mem_mib)),
            wording.result_and_host(job),
        )
        for job in jobs
    )
    print_table(("Job", "User", "Name", "Submitted", "Time", "Peak", "State"), rows, right=(0, 4, 5))


def _shortened(name: str, longest: int) -> str:
    """In the middle, since the names of related runs mostly differ at the end."""
    return name if len(name) <= longest else f"{name[: longest // 2 - 1]}..{name[-(longest - 1) // 2 :]}"
