"""One look for every table. Cells are `Text`, so that nobody's job name is read as markup.

rich's own tables pad each line with spaces, and take seconds over ten thousand rows.
"""

import functools
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from gpuq.records.states import State
from gpuq.text import printable

STATE_STYLES = {
    State.QUEUED: "yellow",
    State.HELD: "yellow",
    State.RUNNING: "cyan",
    State.SUCCEEDED: "green",
    State.FAILED: "red",
    State.CANCELLED: "dim",
}
GAP = 2
# With less room than this beside the other columns, the last one goes on a line of its own.
NARROWEST_WRAP = 24

Cell = str | int | Text
Row = Sequence[Cell | list[Text]]  # only the last cell may be several lines


class Screen:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False)
        self.width, self.ascii_only = self.console.width, self.console.options.ascii_only

    def show(self, lines: Iterable[Text]) -> None:
        if self.console.is_terminal:
            segments = (segment for line in lines for segment in (*self._render(line), Segment.line()))
            self.console.print(Segments(segments), crop=False)
        else:
            print("".join(f"{self._spell(line.plain)}\n" for line in lines), end="")

    def _render(self, line: Text) -> Iterator[Segment]:
        segments = Segment.apply_style(line.render(self.console), self.console.get_style(line.style or "none"))
        return (segment._replace(text=self._spell(segment.text)) for segment in segments)

    def _spell(self, words: str) -> str:
        return words.replace("…", "~") if self.ascii_only else words


def text(value: object, style: str = "", longest: int | None = None) -> Text:
    cell = Text(printable(str(value)), style)
    if longest and cell.cell_len > longest:
        cell.truncate(longest, overflow="ellipsis")
    return cell


@functools.lru_cache(maxsize=256)
def _wrap(words: str, width: int) -> list[str]:
    return textwrap.wrap(words, max(10, width), break_on_hyphens=False)


def wrap(line: Text, width: int) -> list[Text]:
    """For a line in one style."""
    return [line] if line.cell_len <= width else [Text(part, line.style) for part in _wrap(line.plain, width)]


def table(headings: Sequence[str], rows: Iterable[Row], width: int | None = None) -> list[Text]:
    """A heading that starts with > is set to the right. Only the last column wraps, and only given a width."""
    to_right = [heading.startswith(">") for heading in headings]
    body: list[Row] = [[Text(heading.removeprefix(">"), "bold") for heading in headings], *rows]
    cells = [[_as_cell(cell) for cell in row[:-1]] for row in body]
    lasts = [row[-1] if isinstance(row[-1], list) else [text_of(row[-1])] for row in body]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    last_width = max(line.cell_len for last in lasts for line in last) if to_right[-1] else 0
    indent = sum(widths) + GAP * len(widths)
    lines = []
    for row, last in zip(cells, lasts, strict=True):
        parts: list[str | Text] = []
        for cell, column_width, right in zip(row, widths, to_right, strict=False):
            padding = " " * (column_width - _width(cell))
            parts += [padding, cell, " " * GAP] if right else [cell, padding + " " * GAP]
        margin = indent
        if last_width:
            parts.append(" " * (last_width - last[0].cell_len))
        elif width and any(line.cell_len > width - indent for line in last):
            margin = indent if width - indent >= NARROWEST_WRAP else widths[0] + GAP
            last = [Text()] * (margin != indent) + [part for line in last for part in wrap(line, width - margin)]
        first = Text.assemble(*parts, *last[:1])
        first.rstrip()
        lines += [first, *(Text.assemble(" " * margin, line) for line in last[1:])]
    return lines


def text_of(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else text(cell)


def _as_cell(cell: Cell | list[Text]) -> str | Text:
    return cell if isinstance(cell, Text) else printable(str(cell))


def _width(cell: str | Text) -> int:
    return cell.cell_len if isinstance(cell, Text) else cell_len(cell)
