"""The history of the cards: who had which, and how busy each was."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from gpuq.models.base import Record
from gpuq.models.bookings import BookingView

GPU_SAMPLE_EVERY_S = 2
KEPT_GPU_SAMPLES = 300


# The timeline's width is divided into slots, each wide enough for a finger, and a trace is drawn in finer steps.
SLOTS, STEPS = 12, 600
# A slot shows this many short intervals of a card one by one, and bundles them if there are more.
MAX_IN_SLOT = 5
# What an interval is, if not a job on its own card or an outsider.
STRAY, PAUSED = "stray", "paused"


class AllocationInterval(NamedTuple):
    """One stretch of time on one card: an attempt, or a process outside the queue."""

    gpu: int
    user: str
    start: float
    end: float
    jobs: int  # 0 outside the queue; the first release stored short jobs in a row as one interval
    first_job: int | None
    name: str  # of that job, or of the outside program
    attempt: int = 0  # 0 if the job has had no other
    kind: str = ""


class Bundle(NamedTuple):
    """The short intervals of one card in one slot, where they are too many to draw one by one."""

    gpu: int
    outside: bool
    slot: int
    start: float
    end: float
    intervals: int
    jobs: int | None = None  # None if the intervals were too many to read, and were only counted
    attempts: int = 0
    users: tuple[str, ...] = ()  # the one with the most first


class Trace(NamedTuple):
    """When one person's bundled intervals were on a card."""

    gpu: int
    outside: bool
    user: str
    steps: tuple[int, ...]  # the start and the length of each stretch


class AllocationIntervals(Record):
    since: float
    until: float
    intervals: tuple[AllocationInterval, ...] = ()
    bundles: tuple[Bundle, ...] = ()
    traces: tuple[Trace, ...] = ()
    pruned: tuple[int, ...] = ()  # those of the intervals' jobs that have left the history
    gpus: tuple[int, ...] = ()  # all of this host's, used or not
    host: str | None = None  # in a lab with several hosts
    bookings: tuple[BookingView, ...] = ()

    @classmethod
    def bundled(
        cls, intervals: Iterable[AllocationInterval], counted: Iterable[Bundle], since: float, until: float
    ) -> Self:
        """Bundles what would not fit, so that the answer's size does not depend on the number of jobs."""
        slot_s = (until - since) / SLOTS
        single, short = [], defaultdict[tuple[int, bool, int], list[AllocationInterval]](list)
        for interval in intervals:
            if interval.end - interval.start > slot_s:
                single.append(interval)
            else:
                slot = min(SLOTS - 1, max(0, int((interval.end - since) / slot_s)))
                short[interval.gpu, not interval.jobs, slot].append(interval)
        bundles: dict[tuple[int, bool, int], Bundle] = {}
        for bundle in counted:
            earlier = bundles.get(place := bundle[:3])
            bundles[place] = bundle._replace(intervals=bundle.intervals + (earlier.intervals if earlier else 0))
        traced = defaultdict[tuple[int, bool, str], list[tuple[float, float]]](list)
        for place, group in short.items():
            if len(group) <= MAX_IN_SLOT and place not in bundles:
                single += group
                continue
            _, users, starts, ends, jobs, ids, *_, kinds = zip(*group, strict=True)
            for user, start, end in zip(users, starts, ends, strict=True):
                traced[place[0], place[1], user].append((start, end))
            if known := bundles.get(place):
                bundles[place] = known._replace(intervals=known.intervals + len(group))
            else:
                distinct = sum(dict(zip(ids, jobs, strict=True)).values())
                most_first = tuple(user for user, _ in Counter(users).most_common())
                bundles[place] = Bundle(
                    *place, min(starts), max(ends), len(group), distinct, kinds.count(""), most_first
                )
        traces = tuple(Trace(*whose, _steps(spans, since, until)) for whose, spans in traced.items())
        return cls(since=since, until=until, intervals=tuple(single), bundles=tuple(bundles.values()), traces=traces)


def _steps(spans: list[tuple[float, float]], since: float, until: float) -> tuple[int, ...]:
    scale, steps, reached = STEPS / (until - since), list[int](), -1
    for start, end in sorted(spans):
        first, last = int((start - since) * scale), int((end - since) * scale) + 1
        if first > reached or not steps:
            steps += first, last - first
            reached = last
        elif last > reached:
            steps[-1] += last - reached
            reached = last
    return tuple(steps)


class GpuSample(NamedTuple):
    """Every card at one time, by index. None is unknown."""

    at: float
    util: tuple[int | None, ...]
    used_mib: tuple[int | None, ...]


def gpu_sample_of(at: float, cards: Sequence[tuple[int | None, int | None]]) -> GpuSample:
    """From each card's utilisation and memory in use."""
    return GpuSample(at, tuple(util for util, _ in cards), tuple(mib for _, mib in cards))


class GpuSamples(Record):
    gpu_samples: tuple[GpuSample, ...]
