"""Python's spelling of the command line's options."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from numbers import Number
from typing import TypedDict

from pydantic import ValidationError

from gpuq.errors import Refused
from gpuq.models.base import Record, first_problem
from gpuq.protocol import Amendment
from gpuq.submission.command import current_folder
from gpuq.submission.resources import amendment

Word = str | os.PathLike[str] | int | float


class Placement(TypedDict, total=False):
    gpus: int
    gpu_type: str | None
    gpu_ids: Iterable[int] | int | None
    time: str | timedelta | None


def parse_placement(mem: str | None, given: Placement, ram: str | None = None, host: str | None = None) -> Amendment:
    """Numbers pass through as text, so that `mem=8` gets the message about its missing unit."""
    time, gpu_ids = given.get("time"), given.get("gpu_ids")
    if isinstance(time, timedelta):
        time = f"{time.total_seconds():f}s"
    with refusing_invalid():
        return amendment(
            mem=None if mem is None else str(mem),
            gpus=given.get("gpus"),
            time=None if time is None else str(time),
            ram=None if ram is None else str(ram),
            host=host,
            gpu_type=given.get("gpu_type"),
            gpu_ids=None if gpu_ids is None else ",".join(map(str, one_or_many(gpu_ids))),
        )


def one_or_many[Item](given: Iterable[Item] | Item) -> Iterable[Item]:
    """A string is one thing, and not its characters."""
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


def build[Built: Record](kind: type[Built], **fields: object) -> Built:
    with refusing_invalid():
        return kind(**fields)


def only_known(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}: the options are {', '.join(sorted(known))}")
