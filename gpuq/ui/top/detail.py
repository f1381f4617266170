"""One job on the whole screen: its figures, its curves and the end of its log."""

import os
import re
from collections.abc import Sequence

from rich.text import Text

from gpuq.client.logs import open_log, readable_job
from gpuq.errors import GpuqError
from gpuq.models.views import Samples, Shown
from gpuq.ui import wording
from gpuq.ui.curves import Detail, charts
from gpuq.ui.terminal.charts import AXIS_WIDTH, draw_chart, legend
from gpuq.ui.terminal.tables import fit, text

TAIL_BYTES = 64 * 1024
LONGEST_LINE = 400
LEAST_LOG_LINES = 5
# These facts are left out when the screen is small.
_MINOR = {"Folder", "Submitted", "Placed", "Log", "Host use", "Asked"}
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def log_tail(shown: Shown) -> list[Text]:
    """Returns the log's last lines as plain text. Where a progress bar redraws a line, only its last state is kept."""
    try:
        job = readable_job(shown)
        file = open_log(job) if job.attempt else None
    except GpuqError as error:
        return [text(error, "dim")]
    if not file:
        return [text("There is no log.", "dim")]
    try:
        with file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
            written = _ESCAPE.sub("", file.read(TAIL_BYTES).decode(errors="replace"))
    except OSError as error:
        return [text(f"The log cannot be read ({error.strerror}).", "dim")]
    lines = written.removesuffix("\n").split("\n")[-200:]
    return [text(line.rstrip("\r").rpartition("\r")[2][:LONGEST_LINE].expandtabs()) for line in lines]


def draw_detail(detail: Detail, log: Sequence[Text], first_gpu: int, width: int, height: int) -> list[Text]:
    """When not all of the job's GPUs fit, the curves start at the one in position `first_gpu`."""
    curves = _curves(detail.samples, first_gpu, width, height * 2 // 5) if detail.samples else []
    room = height - len(curves) - LEAST_LOG_LINES - 1
    facts = [(label, place, line) for label, lines in detail.facts for place, line in enumerate(lines)]
    if len(facts) > room:
        facts = [fact for fact in facts if fact[0] not in _MINOR]
    lines = [Text.assemble((f"{'' if place else label:<10} ", "bold"), text(line)) for label, place, line in facts]
    lines = [*lines[: max(2, room)], *curves, Text("── Log ".ljust(width, "─"), "dim")]
    return [*lines, *log[-max(1, height - len(lines)) :]]


def _curves(samples: Samples, first_gpu: int, width: int, height: int) -> list[Text]:
    half = width // 2
    pairs = charts(samples, max(4, half - AXIS_WIDTH - 1))
    if not pairs:
        return [text(f"No curves: {wording.why_no_samples(samples.job)}.", "dim")]
    shown = max(1, min(len(pairs), (height - 1) // 5))
    chart_height = max(2, min(10, (height - 1) // shown - 2))
    lines = []
    for place in range(shown):
        memory, busy = (draw_chart(chart, chart_height) for chart in pairs[(first_gpu + place) % len(pairs)])
        lines += [Text.assemble(fit(left, half - 1), " ", right) for left, right in zip(memory, busy, strict=True)]
    more = (f"  g next {'GPU' if samples.job.attempt < 2 else 'curves'}" if shown < len(pairs) else "", "bold")
    return [*lines, Text.assemble(" " * AXIS_WIDTH, legend([memory for memory, _ in pairs]), more)]
