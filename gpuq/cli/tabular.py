"""Rows as aligned text or as CSV. It does without rich, which takes longer to import than `history` takes to run."""

import re
import sys
from collections.abc import Iterable, Sequence
lazy import csv
lazy import unicodedata

from gpuq.errors import Refused
from gpuq.text import printable
lazy from gpuq.cli.report import spreadsheet_cell

_NUMBER = r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?"


def check_format(as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise Refused("--csv and --json are two formats: give one.")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], right: Iterable[int] = ()) -> None:
    """`right` are the columns that are aligned to the right."""
    lines = [[printable(str(cell)) for cell in row] for row in (headings, *rows)]
    widths, to_right = [max(map(_width, column)) for column in zip(*lines, strict=True)], set(right)
    for line in lines:
        spaces = [" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (spaces[at] + cell if at in to_right else cell + spaces[at] for at, cell in enumerate(line))
        print("  ".join(cells).rstrip())


def print_csv(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Numbers keep every digit and their sign. No text can be taken for a formula."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, headings))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    # Most cells are plain, and the full test of each would take most of the time of a long list.
    if not isinstance(value, str) or (value[:1] not in " =+-@" and value.isprintable()):
        return value
    return value if re.fullmatch(_NUMBER, value) else spreadsheet_cell(value)
