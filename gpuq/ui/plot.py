"""Saves a job's curves as a picture. Plotting libraries take longer to import than this takes to draw."""

import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuq.errors import Refused
from gpuq.ui.curves import Chart, outline
from gpuq.units import format_duration

SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
COLUMNS = 460  # a pixel each
_HEADER, _ROW, _LEFT, _ABOVE, _PLOT_HEIGHT, _MARGIN = 64, 220, 64, 34, 150, 24
_WIDTH = 2 * (_LEFT + COLUMNS) + _MARGIN
_INK, _FAINT, _GRID, _JOB, _CARD, _LIMIT = "#1c2330", "#667085", "#e4e7ec", "#2f6fde", "#cfd6e2", "#d9622b"
_SHARPNESS = 2


class _Area(NamedTuple):
    corners: Sequence[tuple[float, float]]
    colour: str


class _Label(NamedTuple):
    x: float
    y: float
    text: str
    colour: str = _FAINT
    anchor: str = "start"
    size: int = 12


def check_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise Refused(f"--plot {path} names no kind of picture: end it with .png, .svg, .pdf or .jpg.")


def save_plot(path: Path, title: str, pairs: Sequence[tuple[Chart, Chart]]) -> None:
    shapes = [_Label(_MARGIN, 28, title, _INK, size=16), *_legend(pairs[0][0].limit is not None)]
    for row, pair in enumerate(pairs):
        for column, chart in enumerate(pair):
            shapes += _chart(chart, _LEFT + column * (_LEFT + COLUMNS), _HEADER + row * _ROW + _ABOVE)
    height = _HEADER + len(pairs) * _ROW
    if path.suffix.lower() == ".svg":
        path.write_text(_svg(shapes, height), encoding="utf-8")
    else:
        _paint(shapes, height, path)


def _box(x: float, y: float, width: float, height: float, colour: str) -> _Area:
    return _Area([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], colour)


def _legend(with_limit: bool) -> Iterator[_Area | _Label]:
    entries = [(_JOB, "this job"), (_CARD, "the whole card"), *[(_LIMIT, "reserved")] * with_limit]
    for place, (colour, meaning) in enumerate(entries):
        yield _box(_MARGIN + 130 * place, 43, 10, 10, colour)
        yield _Label(_MARGIN + 130 * place + 16, 52, meaning)


def _chart(chart: Chart, left: float, top: float) -> Iterator[_Area | _Label]:
    bottom = top + _PLOT_HEIGHT
    yield _Label(left, top - 10, f"{chart.title}: {chart.summary}", _INK, size=13)
    for quarter in range(5):
        yield _box(left, top + _PLOT_HEIGHT * quarter / 4, COLUMNS, 0.5, _GRID)
        elapsed = format_duration(chart.seconds * quarter / 4)
        yield _Label(left + COLUMNS * quarter / 4, bottom + 18, elapsed, anchor="middle")
    yield _Label(left - 8, top + 4, chart.top_label, anchor="end")
    yield _Label(left - 8, bottom + 4, "0", anchor="end")
    for values, colour in ((chart.card, _CARD), (chart.job, _JOB)):
        yield _Area([(left + x * COLUMNS, top + y * _PLOT_HEIGHT) for x, y in outline(values, chart.top)], colour)
    if chart.limit:
        yield _box(left, bottom - _PLOT_HEIGHT * min(1, chart.limit / chart.top), COLUMNS, 1, _LIMIT)


def _svg(shapes: Sequence[_Area | _Label], height: int) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for shape in shapes:
        if isinstance(shape, _Area):
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.corners)
            lines.append(f'<polygon points="{points}" fill="{shape.colour}"/>')
        else:
            style = f'fill="{shape.colour}" text-anchor="{shape.anchor}" font-size="{shape.size}"'
            lines.append(f'<text x="{shape.x}" y="{shape.y}" {style}>{html.escape(shape.text)}</text>')
    return "\n".join([*lines, "</svg>\n"])


def _paint(shapes: Sequence[_Area | _Label], height: int, path: Path) -> None:
    from PIL import Image, ImageDraw, ImageFont  # SVG needs none of it

    image = Image.new("RGB", (_WIDTH * _SHARPNESS, height * _SHARPNESS), "white")
    pen = ImageDraw.Draw(image)
    sizes = {shape.size for shape in shapes if isinstance(shape, _Label)}
    fonts = {size: ImageFont.load_default(size * _SHARPNESS) for size in sizes}
    anchors = {"start": "ls", "middle": "ms", "end": "rs"}
    for shape in shapes:
        if isinstance(shape, _Area):
            pen.polygon([(x * _SHARPNESS, y * _SHARPNESS) for x, y in shape.corners], shape.colour)
        else:
            place = shape.x * _SHARPNESS, shape.y * _SHARPNESS
            pen.text(place, shape.text, shape.colour, fonts[shape.size], anchors[shape.anchor])
    image.save(path, dpi=(96 * _SHARPNESS,) * 2)
