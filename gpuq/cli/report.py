"""`gpuq report` and `gpuq usage`: what people have used, and what one job has."""

import csv as csv_format
import json as json_format
import shutil
import sys
from bisect import bisect_right
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, remark, say
from gpuq.client.connection import Client, ask
from gpuq.errors import Refused
from gpuq.models.accounting import Report, ReportLine
from gpuq.models.views import JobLine, Samples
from gpuq.protocol import ReadReport, ReadSamples
from gpuq.text import printable
from gpuq.ui import wording
from gpuq.units import parse_duration
lazy from gpuq.extras import require
lazy from gpuq.ui.curves import charts, read_samples
lazy from gpuq.ui.plot import COLUMNS as PLOT_COLUMNS
lazy from gpuq.ui.plot import save_plot
lazy from gpuq.ui.terminal.charts import AXIS_WIDTH, draw_chart, legend
lazy from gpuq.ui.terminal.tables import Screen, cut, table, text


def report(
    since: Annotated[str, Option("--since", metavar="TIME", help="How far back, such as 24h or 52w.")] = "7d",
    user: options.User = None,
    csv: Annotated[bool, Option("--csv", help="Print a row for each person.")] = False,
    json: options.Json = False,
) -> None:
    """Show what each person has reserved, used and waited for."""
    _check_format(csv, json)
    figures = ask(ReadReport(last_s=parse_duration(since, "--since"), user=user), Report)
    if json:
        print_json(figures)
    elif csv:
        writer = csv_format.writer(sys.stdout, lineterminator="\n")
        writer.writerow(ReportLine.model_fields)
        writer.writerows(map(spreadsheet_cell, line.model_dump().values()) for line in figures.people)
    else:
        _draw_report(figures)
    if omission := wording.missing_hosts(figures):
        sys.stdout.flush()
        remark(omission)


def _check_format(csv: bool, json: bool) -> None:
    if csv and json:
        raise Refused("--csv and --json are two formats: give one.")


def spreadsheet_cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(value, str):
        return round(value, 6) if isinstance(value, float) else value
    cell = printable(value)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _draw_report(figures: Report) -> None:
    screen = Screen()
    period = f"{wording.clock(figures.since)} to {wording.clock(figures.until)}"
    if not figures.people:
        screen.show([text(f"Nothing was used from {period}.")])
        return
    lines = [(line, "") for line in figures.people] + [(figures.total, "bold")] * (len(figures.people) > 1)
    rows = [
        [text(cut(line.user, 12), style), *(text(cell, style) for cell in wording.report_cells(line))]
        for line, style in lines
    ]
    headings = ["User", *(f">{heading}" for heading in wording.REPORT_HEADINGS)]
    notes = [text(note, "dim") for note in wording.report_notes(figures)]
    screen.show([text(f"From {period}", "bold"), text(""), *table(headings, rows, screen.width), text(""), *notes])


# The columns that nvidia-smi also has describe the whole card, as they do in nvidia-smi.
COLUMNS = {
    "index": "gpu",
    "utilization.gpu": "card_util",
    "utilization.memory": "card_memory_util",
    "memory.used": "card_mib",
    "memory.total": "total_mib",
    "job.utilization.gpu": "job_util",
    "job.memory.used": "job_mib",
}
CHART_HEIGHT = 6
ROWS_TO_DRAW = 2000


def usage(
    job: options.LatestId = None,
    plot: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Save a picture: .png, .svg, .pdf or .jpg.")
    ] = None,
    csv: Annotated[bool, Option("--csv", help="Print a row for each GPU and sample.")] = False,
    json: options.Json = False,
) -> None:
    """Draw a job's GPU memory and utilisation over time."""
    _check_format(csv, json)
    if plot:
        _check_plot(plot)
    with Client.start() as client:
        samples = read_samples(client, ReadSamples(id=job, rows=None if csv or json else ROWS_TO_DRAW))
    if plot:
        _plot(samples, plot)
    if csv:
        writer = csv_format.DictWriter(sys.stdout, ["timestamp", *COLUMNS, "seconds", "attempt"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(_rows(samples))
        remark("Columns that start with job. are this job's; the others are the whole card's. Units are % and MiB.")
    elif json:
        print(json_format.dumps(samples.model_dump(exclude={"rows"}) | {"samples": list(_rows(samples))}))
    elif not samples.rows:
        say(f"{_why_none(samples.job)}.")
    elif not plot:
        _draw_usage(samples)


def _rows(samples: Samples) -> Iterator[dict[str, object]]:
    starts = [attempt.started_at for attempt in samples.attempts]
    for row in samples.rows:
        place = bisect_right(starts, row.at)
        attempt = samples.attempts[place - 1].number if place else None
        # In UTC, since pandas cannot parse a column whose offset changes with summer time.
        timestamp = datetime.fromtimestamp(row.at, UTC).isoformat(timespec="milliseconds")
        figures = {column: getattr(row, name) for column, name in COLUMNS.items()}
        yield {"timestamp": timestamp, **figures, "seconds": round(row.seconds, 3), "attempt": attempt}


def _why_none(job: JobLine) -> str:
    return f"Job {job.id} has no samples: {wording.why_no_samples(job)}"


def _title(job: JobLine) -> str:
    return printable(f"Job {job.id}: {job.name}, by {job.user}; {wording.result(job)}")


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
        raise Refused(f"--plot {path} names no kind of picture: end it with .png, .svg, .pdf or .jpg.")
    require("plot", "--plot")


def _plot(samples: Samples, path: Path) -> None:
    if not samples.rows:
        raise Refused(f"{_why_none(samples.job)}, so there is nothing to plot.")
    save_plot(path, _title(samples.job), charts(samples, PLOT_COLUMNS))
    remark(f"Saved {path}.")


def _draw_usage(samples: Samples) -> None:
    screen = Screen()
    lines = [text(_title(samples.job), "bold")]
    pairs = charts(samples, max(10, shutil.get_terminal_size().columns - AXIS_WIDTH))
    drawn = [chart for pair in pairs for chart in pair]
    for chart in drawn:
        lines += [text(""), *draw_chart(chart, CHART_HEIGHT, screen.ascii_only)]
    for line in lines:
        line.rstrip()
    screen.show([*lines, text(""), legend(drawn, screen.ascii_only)])
