"""Saves pictures of `gpuq top` and the dashboard for the queue in GPUQ_HOME. scripts/screenshots runs it."""

import html
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pyte
from PIL import Image

from tests.box import GPUQ
from tests.views.browser import Browser
from tests.views.viewers import Dashboard, Terminal

COLUMNS, LINES = 104, 42
CELL_WIDTH, CELL_HEIGHT, PADDING = 9, 18, 14
BACKGROUND = "#14181f"
# pyte's names for the terminal's colours.
COLOURS = {"green": "#5fc98a", "cyan": "#56c2d6", "brown": "#e2b85b", "blue": "#6d9ff5", "magenta": "#cf8ae6"}
COLOURS |= {"red": "#f07878"}


class ThisQueue:
    """In place of a test's box."""

    def popen(self, *argv, env=None, **options):
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(str, argv)), env=os.environ | (env or {}), **(piped | options))


def terminal_page(screen):
    runs = []
    for y in range(LINES):
        cells = [screen.buffer[y][x] for x in range(COLUMNS)]
        for cell in cells:
            ink = COLOURS.get(cell.fg, "#7d8696" if cell.italics else "#d5dae3")
            style = f"color:{BACKGROUND};background:{ink}" if cell.reverse else f"color:{ink}"
            runs.append(f'<i style="{style};font-weight:{400 + 300 * cell.bold}">{html.escape(cell.data)}</i>')
        runs.append("<br>")
    box = f"display:inline-block;width:{CELL_WIDTH}px;height:{CELL_HEIGHT}px;overflow:hidden;vertical-align:top"
    return (
        f"<!doctype html><meta charset=utf-8><style>i{{{box};font-style:normal}}body{{margin:0;padding:{PADDING}px;"
        f"background:{BACKGROUND};white-space:pre;"
        f"font:15.5px/{CELL_HEIGHT}px 'DejaVu Sans Mono','DejaVu Sans'}}</style><body>{''.join(runs)}"
    )


def save(png, path):
    """With a palette, which makes it a third of the size."""
    Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main(folder):
    pyte.graphics.TEXT[2] = "+italics"  # pyte has no attribute for dim text, and top has no italics
    dashboard = Dashboard(ThisQueue())
    try:
        with Browser() as browser, tempfile.NamedTemporaryFile(suffix=".html") as page:
            with Terminal(ThisQueue(), GPUQ, "top", columns=COLUMNS, lines=LINES) as top:
                top.shows("q quit")
                Path(page.name).write_text(terminal_page(top.screen), encoding="utf-8")
            browser.open(f"file://{page.name}", COLUMNS * CELL_WIDTH + 2 * PADDING, scale=2)
            save(browser.screenshot(), folder / "top.png")
            browser.open(f"{dashboard.url}/", 1280)
            save(browser.screenshot(843), folder / "web.png")
    finally:
        dashboard.process.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
