"""Turns what a user gave for jobs into ids. A name works wherever an id does."""

import re
from collections.abc import Collection, Iterable
lazy import shlex
lazy import time

from gpuq.errors import Refused
from gpuq.models.states import State
from gpuq.units import MAX_IDS, format_duration, parse_id, parse_ids
lazy from gpuq.client.connection import Client
lazy from gpuq.client.search import complete, pages
lazy from gpuq.models.found import FoundJob
lazy from gpuq.models.search import Criteria
lazy from gpuq.models.views import SweepView

OPEN = tuple(state for state in State if not state.ended)
ENDED = tuple(state for state in State if state.ended)
MAX_CANDIDATES = 6
LONGEST_NAME = 100
# These are read as ids, so that a slip such as 7_0 or 9-7 is explained and never matches a name.
_NUMBERS = re.compile(r"[-\d\s,_.\[\]]*")

type Subject = FoundJob | SweepView


def resolve_ids(texts: Iterable[str], states: Collection[State] = OPEN, *, viewing: bool = False) -> tuple[int, ...]:
    """From ids, ranges and names. A name with a wildcard stands for all that it matches.

    A name means the caller's own job or sweep, and first of all one in `states`. For `viewing`, it can be anyone's.
    """
    ids: list[int] = []
    for text in texts:
        if _NUMBERS.fullmatch(text):
            ids += parse_ids([text])
        elif named := _named(text.strip(), states, viewing, several=True):
            ids += named
        elif len(parts := text.split(",")) > 1:  # only now, since a name can have a comma
            ids += resolve_ids(filter(str.strip, parts), states, viewing=viewing)
        else:
            raise _unknown(text.strip(), viewing)
        if len(ids) > MAX_IDS:
            raise Refused(f"One command takes at most {MAX_IDS:,} ids: give them in parts, or give a sweep's id.")
    return tuple(dict.fromkeys(ids))


def resolve_id(text: str, states: Collection[State] = OPEN, *, viewing: bool = False) -> int:
    if _NUMBERS.fullmatch(text):
        return parse_id(text)
    if named := _named(text.strip(), states, viewing, several=False):
        return named[0]
    raise _unknown(text.strip(), viewing)


def with_ids(texts: Iterable[str]) -> str:
    """For an option such as --after: the same list, with ids in place of names."""
    return ",".join(text if _NUMBERS.fullmatch(text) else ",".join(map(str, resolve_ids([text]))) for text in texts)


def _named(name: str, states: Collection[State], viewing: bool, several: bool) -> list[int]:
    if len(name) > LONGEST_NAME or not name.isprintable():
        return []
    takes_all = several and not {"*", "?"}.isdisjoint(name)
    own = Criteria(names=(name,), mine=True, whole_sweeps=True)
    preferred, anyones = own.but(states=tuple(states)), [own.but(mine=False)] * viewing
    tiers = [preferred, own.but(states=OPEN), own, *anyones]
    if takes_all:
        tiers = tiers[2:] if viewing else tiers[:1]
    with Client.start() as client:
        for criteria in dict.fromkeys(tiers):
            subjects = _matches(client, criteria, MAX_IDS if takes_all else MAX_CANDIDATES, viewing)
            if len(subjects) > 1 and not takes_all:
                raise _ambiguous(name, subjects)
            if subjects:
                return sorted(subject.id for subject in subjects)
    return []


def _matches(client: Client, criteria: Criteria, enough: int, viewing: bool) -> list[Subject]:
    """Newest first. It stops once it has more than `enough`."""
    subjects: dict[int, Subject] = {}
    for page in pages(client, criteria):
        if not viewing:
            complete(page)
        subjects |= {job.id: job for job in page.jobs} | {sweep.id: sweep for sweep in page.sweeps}
        if sum(not _sweep_of(subject) for subject in subjects.values()) > enough:
            break
    # Another host lists the members that it ran, since it does not have their sweep.
    return [subject for _, subject in sorted(subjects.items(), reverse=True) if _sweep_of(subject) not in subjects]


def _sweep_of(subject: Subject) -> int | None:
    return subject.sweep if isinstance(subject, FoundJob) else None


def _ambiguous(name: str, subjects: list[Subject]) -> Refused:
    def describe(subject: Subject) -> str:
        kind = "sweep " if isinstance(subject, SweepView) else ""
        named = "" if subject.name == name else f"{subject.name}, "
        ago = f" {format_duration(time.time() - subject.ended_at)} ago" if subject.ended_at else ""
        return f"{kind}{subject.id} ({named}{subject.state}{ago})"

    listed = ", ".join(map(describe, subjects[:MAX_CANDIDATES]))
    more = f", or more that `gpuq history --name {shlex.quote(name)}` lists" * (len(subjects) > MAX_CANDIDATES)
    return Refused(f"{name!r} could be {listed}{more}: give the id.")


def _unknown(name: str, viewing: bool) -> Refused:
    whose = "no job" if viewing else "no job of yours that this can apply to"
    return Refused(f"{name[:LONGEST_NAME]!r} is not an id, and names {whose}: `gpuq history` lists the jobs.")
