"""`gpuq usage`."""

import csv as csv_format
import json as json_format
import shutil
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import remark, say
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.extras import require
from gpuq.models.views import JobLine, Samples
from gpuq.protocol import ReadSamples
from gpuq.text import printable
from gpuq.ui import wording
from gpuq.ui.curves import charts, read_samples
lazy from gpuq.ui.plot import COLUMNS as PLOT_COLUMNS
lazy from gpuq.ui.plot import save_plot
lazy from gpuq.ui.terminal.charts import AXIS_WIDTH, draw_chart, legend
lazy from gpuq.ui.terminal.tables import Screen, text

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
    if csv and json:
        raise Refused("--csv and --json are two formats: give one.")
    if plot:
        _check_plot(plot)
    with Client.start() as client:
        samples = read_samples(client, ReadSamples(id=job, rows=None if csv or json else ROWS_TO_DRAW))
    if plot:
        _plot(samples, plot)
    if csv:
        writer = csv_format.DictWriter(sys.stdout, ["timestamp", *COLUMNS, "seconds"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(_rows(samples))
        remark("Columns that start with job. are this job's; the others are the whole card's. Units are % and MiB.")
    elif json:
        print(json_format.dumps({"job": samples.job.model_dump(), "samples": list(_rows(samples))}))
    elif not samples.rows:
        say(f"{_why_none(samples.job)}.")
    elif not plot:
        _draw(samples)


def _rows(samples: Samples) -> Iterator[dict[str, object]]:
    for row in samples.rows:
        # In UTC, since pandas cannot parse a column whose offset changes with summer time.
        timestamp = datetime.fromtimestamp(row.at, UTC).isoformat(timespec="milliseconds")
        figures = {column: getattr(row, name) for column, name in COLUMNS.items()}
        yield {"timestamp": timestamp, **figures, "seconds": round(row.seconds, 3)}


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


def _draw(samples: Samples) -> None:
    screen = Screen()
    lines = [text(_title(samples.job), "bold")]
    for pair in charts(samples, max(10, shutil.get_terminal_size().columns - AXIS_WIDTH)):
        for chart in pair:
            lines += [text(""), *draw_chart(chart, CHART_HEIGHT, screen.ascii_only)]
    for line in lines:
        line.rstrip()
    screen.show([*lines, text(""), legend(samples.job.reserved_mib is not None, screen.ascii_only)])
