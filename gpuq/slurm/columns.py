"""Reads the formats of squeue, sinfo and sacct, and lays out their lines."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpuq.errors import Refused
from gpuq.text import printable

MAX_WIDTH = 10_000
LONG_FORMAT_WIDTH = 20


class Detail(IntEnum):
    """How much must be known of each job of an array. The less, the more of them can be read as a group."""

    STATE = 1  # and what all its jobs that succeeded have in common, such as the name and the host
    ATTEMPT = 2  # also its times and resources, which differ only once it has a record of its own
    ALL = 3  # also its command, log and message


class Field[Subject](NamedTuple):
    title: str
    value: Callable[[Subject], object]
    width: int = 0  # sacct's default. Here and in a `Column`, a negative one aligns to the left.
    detail: Detail = Detail.ATTEMPT


class Column[Subject](NamedTuple):
    field: Field[Subject]
    width: int = 0  # zero for as wide as the text
    suffix: str = ""


def detail_for[Subject](columns: Iterable[Column[Subject]]) -> Detail:
    return max(column.field.detail for column in columns)


def _width(digits: str) -> int:
    if len(digits) > 9 or int(digits or 0) > MAX_WIDTH:
        raise Refused(f"A column can be at most {MAX_WIDTH:,} wide: give a smaller width.")
    return int(digits or 0)


def _unknown(field: str, choices: Iterable[str]) -> Refused:
    return Refused(f"The field {field[:100]} is not supported: choose among {', '.join(choices)}.")


def by_letters[Subject](text: str, fields: Mapping[str, Field[Subject]]) -> list[Column[Subject]]:
    """From --format, such as `%.18i %j`. A key of `fields` is a letter, and its long names after spaces."""
    letters = {key.split()[0]: field for key, field in fields.items() if len(key.split()[0]) == 1}
    start, *pieces = text.split("%")
    columns: list[Column[Subject]] = [Column(Field("", lambda _: ""), 0, start)]
    for piece in pieces:
        match = re.fullmatch(r"(\.?)(#|[0-9]*)(all\b|.?)(.*)", piece, re.DOTALL)
        assert match
        if match[3] not in letters:
            raise _unknown(f"%{match[3]}", (f"%{letter}" for letter in letters))
        columns.append(Column(letters[match[3]], _width(match[2].strip("#")) * (1 if match[1] else -1), match[4]))
    return columns


def by_names[Subject](text: str, fields: Mapping[str, Field[Subject]]) -> list[Column[Subject]]:
    """From --Format, such as `JobID:.10,State`."""
    named = {name: field for key, field in fields.items() for name in key.split() if len(name) > 1}
    columns = []
    for item in list(filter(None, text.split(","))) or [text]:
        match = re.fullmatch(r"([^:]*)(?:(:)(\.?)([0-9]*)(.*))?", item, re.DOTALL)
        assert match
        if not (field := named.get(match[1].strip().lower())):
            raise _unknown(match[1], named)
        width = _width(match[4]) if match[2] else LONG_FORMAT_WIDTH
        columns.append(Column(field, width if match[3] else -width, match[5] or ""))
    return columns


def for_sacct[Subject](items: Sequence[str], fields: Sequence[Field[Subject]]) -> list[Column[Subject]]:
    """From items such as `JobName%-30`. A name can be shortened."""
    columns = []
    every = [field.title for field in fields]
    for item in (item for word in items for item in (every if word.lower() == "all" else [word])):
        match = re.fullmatch("([A-Za-z]+)(?:%(-?)([0-9]*))?", item)
        field = match and next((each for each in fields if each.title.lower().startswith(match[1].lower())), None)
        if not (match and field):
            raise _unknown(item, every)
        columns.append(Column(field, _width(match[3]) * (-1 if match[2] else 1) if match[3] else field.width, " "))
    return columns


def lines[Subject](
    columns: Sequence[Column[Subject]], subjects: Iterable[Subject], header: bool, cut_mark: str = ""
) -> Iterator[str]:
    if header:
        yield "".join(_cell(column.field.title, column, "") for column in columns)
    for subject in subjects:
        yield "".join(_cell(printable(str(column.field.value(subject))), column, cut_mark) for column in columns)


def _cell[Subject](text: str, column: Column[Subject], cut_mark: str) -> str:
    if 0 < (width := abs(column.width)) < len(text):
        text = text[: width - len(cut_mark)] + cut_mark
    return (text.rjust(width) if column.width > 0 else text.ljust(width)) + column.suffix
