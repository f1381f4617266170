"""Lays out who had which card, in fractions of the page's width."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuq.models.timeline import Stint
from gpuq.text import count
from gpuq.ui import wording
from gpuq.units import format_duration

# Anything narrower than this share of the width is merged with its neighbours, which bounds the page's size.
FINEST = 1 / 300


class Bar(NamedTuple):
    left: float
    width: float
    job: int | None  # None outside the queue
    title: str


class Lane(NamedTuple):
    user: str
    bars: list[Bar]


def lanes(stints: Iterable[Stint], since: float, until: float) -> dict[int, list[Lane]]:
    """For each card, a lane for each person who was on it."""
    grouped: dict[tuple[int, str], list[Stint]] = defaultdict(list)
    for stint in sorted(stints, key=lambda stint: (stint.jobs > 0, stint.start)):
        grouped[stint.gpu, stint.user].append(stint)
    cards: dict[int, list[Lane]] = defaultdict(list)
    for (gpu, user), theirs in sorted(grouped.items()):
        merged = _merge(theirs, (until - since) * FINEST)
        cards[gpu].append(Lane(user, [_bar(stint, since, until) for stint in merged]))
    return cards


def _merge(stints: Sequence[Stint], finest_s: float) -> Iterator[Stint]:
    last = stints[0]
    for stint in stints[1:]:
        small = min(last.end - last.start, stint.end - stint.start) < 4 * finest_s
        if bool(stint.jobs) == bool(last.jobs) and stint.start - last.end < (finest_s if small else -finest_s):
            last = last._replace(end=max(last.end, stint.end), jobs=last.jobs + stint.jobs)
        else:
            yield last
            last = stint
    yield last


def _bar(stint: Stint, since: float, until: float) -> Bar:
    left = min(1 - FINEST, max(0, stint.start - since) / (until - since))
    width = max(FINEST, min(1, (stint.end - since) / (until - since)) - left)
    what = f"job {stint.first_job}, {stint.name}" if stint.jobs else f"{stint.name}, outside the queue"
    more = f" and {count(stint.jobs - 1, 'other')}" if stint.jobs > 1 else ""
    when = f"{format_duration(stint.end - stint.start)} from {wording.clock(stint.start)}"
    return Bar(left, width, stint.first_job, f"{stint.user}: {what}{more}; {when}")


def ticks(since: float, until: float, every_s: int) -> list[tuple[float, str]]:
    """At round local times, and none so near an edge that its label would be cut."""
    offset = time.localtime(until).tm_gmtoff
    first = math.ceil((since + offset) / every_s) * every_s - offset
    form = "%a %d" if every_s >= 86400 else "%H:%M"
    marks = [((at - since) / (until - since), at) for at in range(first, int(until), every_s)]
    return [(place, time.strftime(form, time.gmtime(at + offset))) for place, at in marks if 0.04 < place < 0.96]
