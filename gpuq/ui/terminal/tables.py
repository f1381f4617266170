"""One look for every table. Cells are `Text`, so that nobody's job name is read as markup.

rich's own tables pad each line with spaces, and take seconds over ten thousand rows.
"""

import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, cast

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from gpuq.models.states import State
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

Line = str | Text  # a string must be printable already
Cell = str | int | Text
Row = Sequence[Cell | list[Text]]  # only the last cell may be several lines


class Screen:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False)
        self.width, self.ascii_only = self.console.width, self.console.options.ascii_only

    def show(self, lines: Iterable[Line]) -> None:
        if self.console.is_terminal:
            segments = (segment for line in lines for segment in (*self._render(line), Segment.line()))
            self.console.print(Segments(segments), crop=False)
        else:
            print(self._for_encoding("\n".join([*map(str, lines), ""])), end="")

    def _render(self, line: Line) -> Iterator[Segment]:
        if isinstance(line, str):
            return iter([Segment(self._for_encoding(line))])
        segments = Segment.apply_style(line.render(self.console), self.console.get_style(line.style or "none"))
        return (segment._replace(text=self._for_encoding(segment.text)) for segment in segments)

    def _for_encoding(self, words: str) -> str:
        return words.replace("…", "~") if self.ascii_only else words


def cut(words: str, longest: int) -> str:
    """Cuts in the middle, since the names of a user's jobs mostly differ at the end."""
    words = printable(words)
    fits = (len(words) if words.isascii() else cell_len(words)) <= longest
    if fits:
        return words
    head, tail = (longest - 1) // 2, longest // 2
    if words.isascii():
        return f"{words[:head]}…{words[len(words) - tail :]}"
    return f"{set_cell_size(words, head)}…{set_cell_size(words[::-1], tail)[::-1]}"


def text(value: object, style: str = "", longest: int | None = None) -> Text:
    line = Text(printable(str(value)), style)
    if longest:
        line.truncate(longest, overflow="ellipsis")
    return line


def fit(line: Text, width: int) -> Text:
    """Cuts or pads the line to exactly this width."""
    fitted = Text.assemble(line)
    fitted.truncate(max(1, width), overflow="ellipsis", pad=True)
    return fitted


def wrap(line: Text, width: int) -> list[Text]:
    """Wraps a line that has a single style."""
    if line.cell_len <= width:
        return [line]
    return [Text(part, line.style) for part in textwrap.wrap(line.plain, max(10, width), break_on_hyphens=False)]


def table(headings: Sequence[str], rows: Iterable[Row], width: int | None = None) -> list[Text]:
    """A heading that starts with > is aligned right. Only the last column wraps, and only given a width."""
    lines = column_lines(headings, list(zip(*rows, strict=True)) or [()] * len(headings), width)
    return [line if isinstance(line, Text) else Text(line) for line in lines]


def column_lines(headings: Sequence[str], cells: Sequence[Row], width: int | None = None) -> list[Line]:
    """Like `table`, from the cells of each column. A line with no style may stay a string, which is much faster."""
    *columns, lasts = ((heading.removeprefix(">"), *column) for heading, column in zip(headings, cells, strict=True))
    padded = [_pad(column, heading.startswith(">")) for column, heading in zip(columns, headings, strict=False)]
    if headings[-1].startswith(">"):
        lasts, width = tuple(_pad(lasts, to_right=True)), None
    widths = [cell_len(str(column[0])) + GAP for column in padded]

    def ending(cell: Cell | list[Text]) -> list[Line]:
        """Lays out a row's last cell: the end of the row's line, then any lines that wrap below it."""
        parts = cell if isinstance(cell, list) else [cell if isinstance(cell, Text) else text(cell)]
        margin = indent = sum(widths)
        if width and any(part.cell_len > width - indent for part in parts):
            margin = indent if width - indent >= NARROWEST_WRAP else widths[0]
            parts = [Text()] * (margin != indent) + [line for part in parts for line in wrap(part, width - margin)]
        lines = [*(parts[:1] or [Text()]), *(Text.assemble(" " * margin, part) for part in parts[1:])]
        return [line if line.style or line.spans else line.plain for line in lines]

    # A long list has no styles and repeats a few reasons, so it is joined as strings and its last cells are cached.
    plain = not any(isinstance(column[0], Text) for column in padded)
    lay_out: Callable[[Any], list[Line]] = ending if {Text, list} & set(map(type, lasts)) else functools.cache(ending)
    gap, lines = " " * GAP, list[Line]()
    rows: Iterable[Any] = zip(*padded, repeat(""))
    for row, ends in zip(map(gap.join, rows) if plain else rows, map(lay_out, lasts), strict=True):
        if plain and isinstance(ends[0], str):
            lines.append((row + ends[0]).rstrip())
        else:
            start = Text(row) if plain else Text.assemble(*(part for cell in row[:-1] for part in (cell, gap)))
            lines.append(line := Text.assemble(start, ends[0]))
            line.rstrip()
        if len(ends) > 1:
            lines += ends[1:]
    lines[0] = Text(str(lines[0]), "bold")
    return lines


def _pad(column: Sequence[Cell | list[Text]], to_right: bool) -> Sequence[str | Text]:
    """All strings, or all `Text`."""
    kinds = set(map(type, column))
    words = cast(Sequence[str], column) if kinds == {str} else list(map(str, column))
    if Text not in kinds and (joined := "".join(words)).isascii() and joined.isprintable():
        return list(map(str.rjust if to_right else str.ljust, words, repeat(max(map(len, words)))))
    cells = [cell if isinstance(cell, Text) else printable(str(cell)) for cell in column]
    words = list(map(str, cells))
    widest = max(map(cell_len, words))
    spaces = (" " * (widest - cell_len(each)) for each in words)
    return [Text.assemble(*(pair if to_right else pair[::-1])) for pair in zip(spaces, cells, strict=True)]
