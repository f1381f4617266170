"""What jobs can be searched by."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import Field

from gpuq.models.base import Record
from gpuq.models.spec import Id
from gpuq.models.states import Reason, State

MAX_ALTERNATIVES = 100
MAX_NAMED_IDS = 10_000

Text = Annotated[str, Field(min_length=1, max_length=200)]


class Criteria(Record):
    """A job must meet every one that is given. In a list, it must match any one item."""

    names: Annotated[tuple[Text, ...], Field(max_length=MAX_ALTERNATIVES)] = ()  # * and ? are wildcards; any case
    users: Annotated[tuple[Text, ...], Field(max_length=MAX_ALTERNATIVES)] = ()
    mine: bool = False
    states: Annotated[tuple[State, ...], Field(max_length=MAX_ALTERNATIVES)] = ()
    reasons: Annotated[tuple[Reason, ...], Field(max_length=MAX_ALTERNATIVES)] = ()
    # A job is in a period if it waited or ran at any time in it.
    since: float | None = None
    until: float | None = None
    # An absolute path, which the job's folder is or lies under. Only those who may see a job's folder find it this way.
    folder: str | None = None
    sweep: Id | None = None
    ids: Annotated[tuple[Id, ...], Field(max_length=MAX_NAMED_IDS)] = ()  # a sweep's id stands for its members
    # A sweep that matches is found in place of its members. Until it ends, it is in every state that is no ending.
    whole_sweeps: bool = False


def as_glob(pattern: str) -> str:
    """For SQLite's GLOB and for fnmatch, on names in `casefold`. A bracket is plain text, as in `test[1]`."""
    return pattern.casefold().replace("[", "[[]")


def name_matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    """The matcher takes a name in `casefold`."""
    return re.compile("|".join(fnmatch.translate(as_glob(pattern)) for pattern in patterns)).match
