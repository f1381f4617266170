"""Curves in block characters."""

from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from gpuq.client.curves import Chart, Values
from gpuq.units import format_duration

AXIS_WIDTH = 7
_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " ..::::##"
_JOB, _CARD, _LIMIT = "cyan", "bright_black", "yellow"


def _eighths(value: float | None, top: float, height: int) -> int:
    """Anything above zero shows."""
    return max(1, round(8 * height * min(1, value / top))) if value else 0


def graph(values: Values, top: float, height: int) -> list[str]:
    """The top line first. A known zero has a baseline, so that it differs from no reading."""
    levels = [_eighths(value, top, height) for value in values]
    lines = ["".join([_BLOCKS[min(8, max(0, level - 8 * row))] for level in levels]) for row in range(height)]
    lines[0] = "".join(["_" if value == 0 else block for value, block in zip(values, lines[0], strict=True)])
    return lines[::-1]


def legend(with_limit: bool, ascii_only: bool = False) -> Text:
    job, card, limit = "#o-" if ascii_only else "█░╌"
    entries = [(job, _JOB, "this job"), (card, _CARD, "the rest of the card's use")]
    entries += [(limit, _LIMIT, "reserved")] * with_limit
    return Text("  ").join(Text.assemble((glyph, style), (f" {meaning}", "dim")) for glyph, style, meaning in entries)


def draw_chart(chart: Chart, height: int, ascii_only: bool = False) -> list[Text]:
    """A title, `height` lines of curves, and the time."""
    blocks = _ASCII_BLOCKS if ascii_only else _BLOCKS
    shade, dash, axis = "o-|" if ascii_only else "░╌│"
    pairs = zip(chart.job, chart.card, strict=True)
    levels = [(_eighths(job, chart.top, height), _eighths(card, chart.top, height)) for job, card in pairs]
    limit_row = (_eighths(chart.limit, chart.top, height) - 1) // 8

    def cell(job: int, card: int, row: int) -> tuple[str, str]:
        if job > 8 * row:
            return blocks[min(8, job - 8 * row)], _JOB
        if row == limit_row:
            return dash, _LIMIT
        return (shade, _CARD) if card - 8 * row >= 4 else (" ", "")

    lines = [Text.assemble((chart.title, "bold"), f"  {chart.summary}")]
    for row in reversed(range(height)):
        label = chart.top_label if row == height - 1 else "" if row else "0"
        cells = [cell(job, card, row) for job, card in levels]
        lines.append(Text.assemble((f"{label:>{AXIS_WIDTH - 1}}{axis}", "dim"), *_runs(cells)))
    end = format_duration(chart.seconds)
    return [*lines, Text(f"{'':{AXIS_WIDTH}}0s{end:>{max(0, len(levels) - 2)}}", "dim")]


def _runs(cells: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [("".join(glyph for glyph, _ in run), style) for style, run in groupby(cells, lambda cell: cell[1])]
