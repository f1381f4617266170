"""Lays out who had which card, in fractions of the page's width."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from typing import NamedTuple, Self

from gpuq.errors import Refused
from gpuq.models.timeline import PAUSED, SLOTS, STRAY, AllocationInterval, AllocationIntervals, Bundle, Trace
from gpuq.text import count
from gpuq.ui.terminal.tables import cut
from gpuq.ui.web.job_list import list_address
from gpuq.units import format_duration

HOUR_S, DAY_S = 3600, 86400
SPANS = {"hour": HOUR_S, "day": DAY_S, "week": 7 * DAY_S}
SHORTEST_S, LONGEST_S, ZOOM = 60, 32 * DAY_S, 3
LATEST = 2**33
TICKS_S = (20, 60, 120, 300, 600, 1800, *(hours * HOUR_S for hours in (1, 2, 4, 12, 24, 48, 120, 240)))
MAX_TICKS, MAX_TICKS_WITH_SECONDS = 7, 5
LETTERS = 150  # about as many as fit across a desktop's page
NARROW = 0.15  # a box below this width has room for no more than an id and a short name
MAX_NAMED = 3
_KINDS = {STRAY: ", on a card that it was not given", PAUSED: ", paused"}
BOOKED = "booked"


class Period(NamedTuple):
    length_s: int
    until: int | None = None  # None follows the present

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        last, until = query.get("last", "day").strip().lower(), query.get("until", "").strip()
        try:
            if day := query.get("day", "").strip():
                midnight = datetime.combine(date.fromisoformat(day), datetime.min.time())
                end = int((midnight + timedelta(days=1)).timestamp())
                period = cls(end - int(midnight.timestamp()), end)  # a day on which the clocks change is not 24 hours
            else:
                period = cls(SPANS.get(last) or int(last), int(until) if until else None)
            ends_in_range = period.until is None or LONGEST_S < period.until <= LATEST
            if ends_in_range and SHORTEST_S <= period.length_s <= LONGEST_S:
                return period
        except ValueError, OverflowError:
            pass
        raise Refused("The timeline cannot show that time: choose a day, or go back to Timeline above.")

    @classmethod
    def around(cls, middle: float, length_s: float, now: float) -> Self:
        """Moved back if it would reach from the past into the future."""
        length_s = min(LONGEST_S, max(SHORTEST_S, math.ceil(length_s)))
        until = math.ceil(middle + length_s / 2)
        return cls(length_s, None if until - length_s < now <= until else until)

    @property
    def span(self) -> str:
        return next((name for name, length_s in SPANS.items() if length_s == self.length_s), str(self.length_s))

    @property
    def address(self) -> str:
        return f"/timeline?last={self.span}" + (f"&until={self.until}" if self.until else "")

    def moves(self, now: float, horizon: float) -> dict[str, str | None]:
        """Where each control leads. Nothing lies beyond `horizon`."""
        until, length_s = self.until or now, self.length_s
        middle = until - length_s / 2

        def zoomed(new_s: float) -> str:
            return Period.around(middle if self.until else now, new_s, now).address

        reaches_now = until < now <= until + length_s * (1 + 1 / SLOTS)
        later = Period(length_s, None if reaches_now else int(until) + length_s)
        return {
            "← Earlier": Period(length_s, int(until) - length_s).address,
            "Later →": later.address if until < horizon else None,
            "Zoom in": zoomed(length_s / ZOOM) if length_s > SHORTEST_S else None,
            "Zoom out": zoomed(length_s * ZOOM) if length_s < LONGEST_S else None,
            "Now": Period(length_s).address if self.until else None,
        }


class Bar(NamedTuple):
    """Its box has a label and is never too narrow to tap. The line along its foot has the true length."""

    left: float
    width: float
    line: tuple[float, float] | None  # the left and the width; a bundle has traces instead
    user: str | None
    kind: str  # a class of the style sheet
    label: str
    words: str
    address: str | None

    @property
    def narrow(self) -> bool:
        return self.width < NARROW


@dataclass
class Row:
    bars: list[Bar] = field(default_factory=list)
    traces: list[tuple[str, str]] = field(default_factory=list)  # a user, and an SVG path
    outside: bool = False


def _booked(found: AllocationIntervals) -> list[AllocationInterval]:
    return [
        AllocationInterval(gpu, each.user, each.begins_at, each.ends_at, 0, None, f"booking {each.id}", kind=BOOKED)
        for each in found.bookings
        if each.begins_at < found.until and each.ends_at > found.since
        for gpu in each.gpus
    ]


def rows_by_card(found: AllocationIntervals, now: float) -> dict[int, list[Row]]:
    """On each card: bundles of jobs, then single bars in as many rows as they need, then bundles of outsiders."""
    bundled = defaultdict[tuple[int, bool], Row](Row)
    for bundle in sorted(found.bundles, key=lambda bundle: bundle.slot):
        bundled[bundle.gpu, bundle.outside].bars.append(_bundle_bar(bundle, found, now))
    for trace in found.traces:
        bundled[trace.gpu, trace.outside].traces.append((trace.user, _path(trace)))
    cards = defaultdict[int, list[Row]](list, {gpu: [] for gpu in found.gpus})
    pruned = set(found.pruned)
    for interval in sorted([*found.intervals, *_booked(found)], key=lambda interval: interval.start):
        bar = _bar(interval, found, interval.first_job in pruned)
        rows = cards[interval.gpu]
        row = next((row for row in rows if row.bars[-1].left + row.bars[-1].width <= bar.left + 1e-9), None)
        if row is None:
            rows.append(row := Row())
        row.bars.append(bar)
    for (gpu, outside), row in bundled.items():
        row.outside = outside
        cards[gpu].insert(len(cards[gpu]) if outside else 0, row)
    return cards


def _path(trace: Trace) -> str:
    return "M%d 0h%d" * (len(trace.steps) // 2) % trace.steps


def _when(start: float, end: float) -> str:
    return f"{format_duration(end - start)} from {time.strftime('%a %d %b %H:%M:%S', time.localtime(start))}"


def _bar(interval: AllocationInterval, found: AllocationIntervals, pruned: bool) -> Bar:
    length_s, job = found.until - found.since, interval.first_job
    left = max(0, interval.start - found.since) / length_s
    true_width = max(0, min(1, (interval.end - found.since) / length_s) - left)
    width = max(1 / SLOTS, true_width)
    name = cut(interval.name, max(4, int(width * LETTERS) - len(f"{job or ''} ")))
    if interval.kind == BOOKED:
        label, what = f"booked by {interval.user}", interval.name
    elif job:
        attempt = f", attempt {interval.attempt}" if interval.attempt else ""
        more = f" and {count(interval.jobs - 1, 'other')}" if interval.jobs > 1 else ""
        note = _KINDS.get(interval.kind, "") + ", no longer in the history" * pruned
        number = f" ({interval.attempt})" if interval.attempt else ""
        label, what = f"{job}{number} {name}{more}{note}", f"job {job}, {interval.name}{attempt}{more}{note}"
    else:
        label, what = f"{name}, outside", f"{interval.name}, outside the queue"
    return Bar(
        left=min(left, 1 - width),
        width=width,
        line=(left, true_width),
        user=interval.user,
        kind=interval.kind or ("used" if job else "outside"),
        label=f"{label} · {interval.user}" if interval.kind != BOOKED and width >= NARROW else label,
        words=f"{interval.user}: {what}; {_when(interval.start, interval.end)}",
        address=f"/jobs/{job}" if job and not pruned else None,
    )


def _bundle_bar(bundle: Bundle, found: AllocationIntervals, now: float) -> Bar:
    if bundle.outside:
        label = f"{bundle.intervals:,} outside"
        what = f"{bundle.intervals:,} times outside the queue"
    elif bundle.jobs is None:
        label = what = count(bundle.intervals, "attempt")
    else:
        label = count(bundle.jobs, "job")
        what = label + (f", {bundle.attempts:,} attempts" if bundle.attempts > bundle.jobs else "")
    more = f" and {count(len(bundle.users) - MAX_NAMED, 'other')}" if len(bundle.users) > MAX_NAMED else ""
    who = f"{', '.join(bundle.users[:MAX_NAMED])}{more}: " if bundle.users else ""
    address: str | None = Period.around((bundle.start + bundle.end) / 2, 1.1 * (bundle.end - bundle.start), now).address
    if found.until - found.since <= SHORTEST_S + 1:
        address = None if bundle.outside else list_address(since=bundle.start, until=bundle.end + 1)
    user = bundle.users[0] if len(bundle.users) == 1 else None
    words = f"{who}{what}; {_when(bundle.start, bundle.end)}"
    return Bar(bundle.slot / SLOTS, 1 / SLOTS, None, user, "bundle", label, words, address)


def people(cards: Iterable[list[Row]]) -> list[str]:
    rows = [row for card in cards for row in card]
    named = {bar.user for row in rows for bar in row.bars if bar.user}
    return sorted(named.union(user for row in rows for user, _ in row.traces))


def ticks(since: float, until: float) -> Iterator[tuple[float, str]]:
    """At round local times, and none so near an edge that its label would be cut."""
    length_s = until - since
    every_s = next(each for each in TICKS_S if length_s / each <= (MAX_TICKS if each >= 60 else MAX_TICKS_WITH_SECONDS))
    form = "%a %d" if every_s >= DAY_S else "%H:%M" if every_s >= 60 else "%H:%M:%S"
    offset = time.localtime(until).tm_gmtoff
    for at in range(math.ceil((since + offset) / every_s) * every_s, int(until + offset), every_s):
        # The offset can change within the period.
        moment = at - time.localtime(at - offset).tm_gmtoff
        if 0.04 < (place := (moment - since) / length_s) < 0.96:
            yield place, time.strftime(form, time.gmtime(at))
