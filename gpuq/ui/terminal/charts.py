"""Draws curves with text characters."""

import functools
from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from gpuq.ui.curves import Chart, Values
from gpuq.units import format_duration

AXIS_WIDTH = 7
_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " ..::::##"
_BRAILLE, _LEFT_DOTS, _RIGHT_DOTS = 0x2800, (0, 0x40, 0x44, 0x46, 0x47), (0, 0x80, 0xA0, 0xB0, 0xB8)
_JOB, _CARD, _LIMIT = "cyan", "bright_black", "yellow"


def _eighths(value: float | None, top: float, height: int) -> int:
    """A bar's height in eighths of a line. Any value above zero gets at least one."""
    return max(1, round(8 * height * min(1, value / top))) if value else 0


def graph(values: Values, top: float, height: int) -> list[str]:
    """Draws in Braille dots, two values to a column. Zero is one dot high, so that it differs from no reading."""
    levels = [0 if value is None else max(1, round(4 * height * min(1, value / top))) for value in values]
    return [
        "".join([_dots(left - 4 * row, right - 4 * row) for left, right in zip(levels[::2], levels[1::2], strict=True)])
        for row in reversed(range(height))
    ]


@functools.cache
def _dots(left: int, right: int) -> str:
    bits = _LEFT_DOTS[min(4, max(0, left))] | _RIGHT_DOTS[min(4, max(0, right))]
    return chr(_BRAILLE + bits) if bits else " "


def legend(charts: Sequence[Chart], ascii_only: bool = False) -> Text:
    job, card, limit = "#o-" if ascii_only else "█░╌"
    entries = [(job, _JOB, "this job"), (card, _CARD, "the rest of the card's use")]
    entries += [(limit, _LIMIT, "reserved")] * any(chart.limit for chart in charts)
    entries += [("?", "dim", "not read")] * any(True in chart.gaps for chart in charts)
    return Text("  ").join(Text.assemble((glyph, style), (f" {meaning}", "dim")) for glyph, style, meaning in entries)


def draw_chart(chart: Chart, height: int, ascii_only: bool = False) -> list[Text]:
    """Returns a title, `height` lines of curves, and the time axis."""
    blocks = _ASCII_BLOCKS if ascii_only else _BLOCKS
    shade, dash, axis = "o-|" if ascii_only else "░╌│"
    pairs = zip(chart.job, chart.card, strict=True)
    levels = [(_eighths(job, chart.top, height), _eighths(card, chart.top, height)) for job, card in pairs]
    limit_row = (_eighths(chart.limit, chart.top, height) - 1) // 8

    def cell(job: int, card: int, gap: bool, row: int) -> tuple[str, str]:
        if gap and not row:
            return "?", "dim"
        if job > 8 * row:
            return blocks[min(8, job - 8 * row)], _JOB
        if row == limit_row:
            return dash, _LIMIT
        return (shade, _CARD) if card - 8 * row >= 4 else (" ", "")

    lines = [Text.assemble((chart.title, "bold"), f"  {chart.summary}")]
    for row in reversed(range(height)):
        label = chart.top_label if row == height - 1 else "" if row else "0"
        glyphs = (cell(*level, gap, row) for level, gap in zip(levels, chart.gaps, strict=True))
        runs = groupby(glyphs, key=lambda each: each[1])
        cells = [("".join(glyph for glyph, _ in run), style) for style, run in runs]
        lines.append(Text.assemble((f"{label:>{AXIS_WIDTH - 1}}{axis}", "dim"), *cells))
    end = format_duration(chart.seconds)
    return [*lines, Text(f"{'':{AXIS_WIDTH}}0s{end:>{max(0, len(levels) - 2)}}", "dim")]
