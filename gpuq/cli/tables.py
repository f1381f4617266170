"""One look for every table. Cells are `Text`, so that nobody's job name is read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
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
Cell = str | int | Text


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def text(value: object, style: str = "", longest: int | None = None) -> Text:
    cell = Text(printable(str(value)), style)
    if longest:
        cell.truncate(longest, overflow="ellipsis")
    return cell


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> Table:
    """A heading that starts with > is set to the right. Only the last column wraps."""
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for place, heading in enumerate(headings, 1):
        made.add_column(
            heading.removeprefix(">"),
            justify="right" if heading.startswith(">") else "left",
            no_wrap=place < len(headings),
            overflow="fold",
        )
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return made
