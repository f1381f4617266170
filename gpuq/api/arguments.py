"""Python's spelling of the command line's options."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypedDict, TypeVar

from pydantic import ValidationError

from gpuq.client.resources import amendment
from gpuq.errors import Refused
from gpuq.protocol import Amendment
from gpuq.records.base import Record, first_problem

Built = TypeVar("Built", bound=Record)


class Placement(TypedDict, total=False):
    gpus: int
    gpu_type: str | None
    gpu_ids: Iterable[int] | None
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
            gpu_ids=None if gpu_ids is None else ",".join(map(str, gpu_ids)),
        )


@contextmanager
def refusing_invalid() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise Refused(first_problem(error)) from None


def build(kind: type[Built], **fields: object) -> Built:
    with refusing_invalid():
        return kind(**fields)


def only_known(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}: the options are {', '.join(sorted(known))}")
