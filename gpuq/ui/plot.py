"""Saves a job's curves as a picture, with matplotlib."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpuq.ui.curves import Chart, gap_spans

COLUMNS = 460  # about one for each pixel, so that a short peak stays visible
_JOB, _CARD, _LIMIT = "#2f6fde", "#cfd6e2", "#d9622b"
_TIME_UNITS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_STYLE = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#e4e7ec",
    "savefig.dpi": 192,
    "svg.fonttype": "none",  # keeps the text searchable
    "text.parse_math": False,  # a job's name may contain $
}


def save_plot(path: Path, title: str, pairs: Sequence[tuple[Chart, Chart]]) -> None:
    """Draws a row for each GPU. The file's suffix chooses the format."""
    # "default" sets aside the user's matplotlibrc, which might ask for LaTeX.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(11, 0.9 + 2.4 * len(pairs)), layout="constrained")
        figure.suptitle(title, x=0.01, horizontalalignment="left", fontsize=12)
        rows = figure.subplots(len(pairs), 2, squeeze=False)
        for (left, right), (memory, utilisation) in zip(rows, pairs, strict=True):
            _draw(left, memory, "GiB", 1024)
            _draw(right, utilisation, "%", 1)
        keys = {text: key for axes in rows[:, 0] for key, text in zip(*axes.get_legend_handles_labels(), strict=True)}
        figure.legend(keys.values(), keys, loc="outside lower right", ncols=4, frameon=False)
        figure.savefig(path)


def _draw(axes: Axes, chart: Chart, unit: str, per_unit: int) -> None:
    time_unit = next((name for name, length_s in _TIME_UNITS.items() if chart.seconds >= 3 * length_s), "seconds")
    duration = (chart.seconds or 1) / _TIME_UNITS[time_unit]
    edges = [duration * column / len(chart.job) for column in range(len(chart.job) + 1)]
    for values, colour, label, layer in ((chart.job, _JOB, "this job", 2), (chart.card, _CARD, "whole card", 1)):
        heights = [math.nan if value is None else value / per_unit for value in values]
        axes.stairs(heights, edges, fill=True, color=colour, label=label, zorder=layer)
    for start, end in gap_spans(chart):
        axes.axvspan(start * duration, end * duration, fill=False, hatch="//", color=_CARD, label="not read")
    if chart.limit:
        axes.axhline(chart.limit / per_unit, color=_LIMIT, linewidth=1, label="reserved", zorder=3)
    axes.set(title=f"{chart.title}: {chart.summary}", xlabel=time_unit, ylabel=unit)
    axes.set(xlim=(0, duration), ylim=(0, chart.top / per_unit))
