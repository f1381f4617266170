"""Lays out who had which card, in fractions of the page's width."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuq.models.timeline import AllocationInterval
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


def lanes(intervals: Iterable[AllocationInterval], since: float, until: float) -> dict[int, list[Lane]]:
    """For each card, a lane for each person who was on it."""
    grouped: dict[tuple[int, str], list[AllocationInterval]] = defaultdict(list)
    for interval in sorted(intervals, key=lambda interval: (interval.jobs > 0, interval.start)):
        grouped[interval.gpu, interval.user].append(interval)
    cards: dict[int, list[Lane]] = defaultdict(list)
    for (gpu, user), theirs in sorted(grouped.items()):
        merged = _merge(theirs, (until - since) * FINEST)
        cards[gpu].append(Lane(user, [_bar(interval, since, until) for interval in merged]))
    return cards


def _merge(intervals: Sequence[AllocationInterval], finest_s: float) -> Iterator[AllocationInterval]:
    last = intervals[0]
    for interval in intervals[1:]:
        small = min(last.end - last.start, interval.end - interval.start) < 4 * finest_s
        if bool(interval.jobs) == bool(last.jobs) and interval.start - last.end < (finest_s if small else -finest_s):
            last = last._replace(end=max(last.end, interval.end), jobs=last.jobs + interval.jobs)
        else:
            yield last
            last = interval
    yield last


def _bar(interval: AllocationInterval, since: float, until: float) -> Bar:
    left = min(1 - FINEST, max(0, interval.start - since) / (until - since))
    width = max(FINEST, min(1, (interval.end - since) / (until - since)) - left)
    what = f"job {interval.first_job}, {interval.name}" if interval.jobs else f"{interval.name}, outside the queue"
    more = f" and {count(interval.jobs - 1, 'other')}" if interval.jobs > 1 else ""
    when = f"{format_duration(interval.end - interval.start)} from {wording.clock(interval.start)}"
    return Bar(left, width, interval.first_job, f"{interval.user}: {what}{more}; {when}")


def ticks(since: float, until: float, every_s: int) -> list[tuple[float, str]]:
    """At round local times, and none so near an edge that its label would be cut."""
    offset = time.localtime(until).tm_gmtoff
    first = math.ceil((since + offset) / every_s) * every_s - offset
    form = "%a %d" if every_s >= 86400 else "%H:%M"
    marks = [((at - since) / (until - since), at) for at in range(first, int(until), every_s)]
    return [(place, time.strftime(form, time.gmtime(at + offset))) for place, at in marks if 0.04 < place < 0.96]
