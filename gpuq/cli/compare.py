"""`gpuq compare`."""

import json as json_format
import math
import sys
import time
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import remark
from gpuq.cli.tabular import check_format, print_csv, print_table
from gpuq.client.connection import ask
from gpuq.client.results import Comparison, sort_rows
from gpuq.errors import Refused
from gpuq.models.views import Shown
from gpuq.protocol import Show
from gpuq.ui import wording

MAX_NOTES = 3


def compare(
    jobs: options.OptionalIds = None,
    pattern: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="Take the last figure after these words in each log, or in a regex's group."),
    ] = None,
    sort: Annotated[str | None, Option(metavar="COLUMN", help="Lowest first.")] = None,
    descending: Annotated[bool, Option("--descending", "-d", help="Highest first.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print a row for each job.")] = False,
    json: options.Json = False,
) -> None:
    """Compare the jobs of a sweep, or any jobs, by their results; by default, your latest.

    A job reports results by printing a line such as: gpuq-result loss=0.12 accuracy=0.9

    \b
    gpuq compare 40 --sort loss
    gpuq compare 40 --pattern 'val acc' --sort val_acc --descending --csv
    """
    check_format(csv, json)
    if descending and sort is None:
        raise Refused("--descending goes with --sort: name the column to sort by.")
    ids = options.resolve_ids(jobs or (), viewing=True) or [ask(Show(brief=True), Shown).subject.id]
    comparison = Comparison.read(ids, pattern or ())
    rows = comparison.rows(time.time())
    if sort is not None and (comparison.figures or sort.strip().lower() in map(str.lower, rows[0])):
        sort_rows(rows, sort, descending)
    if json:
        # JSON has no NaN or infinity.
        finite = [{name: value if _is_finite(value) else None for name, value in row.items()} for row in rows]
        print(json_format.dumps({"jobs": finite}))
    elif csv:
        print_csv(list(rows[0]), (row.values() for row in rows))
    else:
        _print_table(comparison, rows)
    sys.stdout.flush()
    notes = comparison.notes
    for note in notes[:MAX_NOTES] + [f"And {len(notes) - MAX_NOTES:,} more like these."] * (len(notes) > MAX_NOTES):
        remark(f"gpuq: {note}")
    if not comparison.figures:
        how = "have each job print `gpuq-result loss=0.12`, or name a figure in its log with --pattern loss"
        remark(f"gpuq: {'--pattern finds no figure in any log' if pattern else f'no results yet: {how}'}.")


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def _print_table(comparison: Comparison, rows: list[dict[str, object]]) -> None:
    jobs, now = {job.id: job for job in comparison.jobs}, time.time()
    columns = list(rows[0])[3:-2]
    if len({job.name for job in jobs.values()}) > 1 and not comparison.parameters:
        columns.insert(0, "name")
    lines = []
    for row in rows:
        job = jobs[int(str(row["id"]))]
        cells = ("-" if (value := row[name]) is None else _short(value) for name in columns)
        peak = "-" if job.peak_mem_mib is None else wording.size(job.peak_mem_mib)
        lines.append((job.id, *cells, wording.run_time(job, now), peak, wording.result(job)))
    numeric = [at for at, name in enumerate(columns, 1) if not any(isinstance(row[name], str) for row in rows)]
    print_table(("Job", *columns, "Time", "Peak", "State"), lines, (0, *numeric, len(columns) + 1, len(columns) + 2))


def _short(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value
