"""Converts and checks the arguments of the Python API."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from numbers import Number
from typing import SupportsFloat, TypedDict

from pydantic import ValidationError

from gpuq.client.naming import with_ids
from gpuq.errors import Refused
from gpuq.models.base import first_problem
from gpuq.models.spec import JobSpec, Option, Use, options_for, parse_spec
from gpuq.submission.command import current_folder
from gpuq.units import parse_duration

Word = str | os.PathLike[str] | int | float


# These two only give editors and type checkers the options' Python types. At run time, models/spec.py decides.
class CheckOptions(TypedDict, total=False):
    gpus: int
    gpu_type: str | None
    gpu_ids: Iterable[int] | int | None


class ReserveOptions(CheckOptions, total=False):
    time: str | timedelta | None
    name: str | None
    no_pause: bool


def parse_options(use: Use, given: Mapping[str, object], also: Iterable[str] = ()) -> JobSpec:
    """`also` names the other keywords that the calling function takes."""
    options = {option.keyword: option for option in options_for(use).values()}
    if unknown := given.keys() - (known := {*options, *also}):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}: the options are {', '.join(sorted(known))}")
    values = {name: _as_typed(given[name], option) for name, option in options.items() if given.get(name) is not None}
    if isinstance(notify := given.get("notify"), str):
        values["notify_on"] = notify
    return parse_spec(values)


def _as_typed(value: object, option: Option) -> object:
    """Turns a value into what would be typed on the command line, so that `mem=8` is told of its missing unit."""
    if option.metavar is None:
        return bool(value) or None
    if option.metavar == "N":
        return value
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if option.metavar == "ID":
        return with_ids(str(getattr(each, "id", each)) for each in one_or_many(value)) or None
    if option.metavar == "LIST":
        return ",".join(map(str, one_or_many(value)))
    return os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)


def one_or_many[Item](given: Iterable[Item] | Item) -> Iterable[Item]:
    """A string counts as one item."""
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def parse_environment(added: Mapping[str, Word] | None) -> dict[str, str]:
    if not isinstance(added, Mapping | None):
        raise Refused('env must be a dict: write it like {"SEED": 1}.')
    environment = {}
    for name, value in (added or {}).items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
            raise Refused(f"env cannot set {name!r}: give a name with no = in it, and no NUL in name or value.")
        if not isinstance(value, str | os.PathLike | Number):
            raise Refused(f"env[{name!r}] is {value!r}: give a string, a number or a path.")
        environment[name] = str(value)
    return environment


def parse_timeout(timeout: float | str | timedelta | None) -> float:
    if isinstance(timeout, str):
        return parse_duration(timeout, "timeout")
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    if timeout is not None and (not isinstance(timeout, SupportsFloat) or math.isnan(timeout)):
        raise Refused(f'timeout={timeout!r} is not a time: give seconds, or a text such as "2h".')
    return math.inf if timeout is None else float(timeout)


def parse_folder(cwd: str | os.PathLike[str] | None) -> str:
    if cwd is None:
        return current_folder()
    if not isinstance(cwd, str | os.PathLike) or not os.path.isdir(folder := os.path.expanduser(cwd)):
        raise Refused(f"cwd={str(cwd)!r} is not a folder: create it, or check the path.")
    return os.path.realpath(folder)


@contextmanager
def refusing_invalid() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Refused(first_problem(error)) from None
