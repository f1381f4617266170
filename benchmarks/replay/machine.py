"""Four GPUs in virtual time."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from statistics import fmean
from typing import Protocol

from benchmarks.replay.streams import DAY, LATE_FROM, Job

GPUS = 4
CAPACITY_MIB = 11172
CONTEXT_MIB = 450
RESTING_SHARE = 0.2  # of a job's memory beside its context, which it keeps while paused
SHARED_SPEED = 0.96
# A policy may change its mind as time passes, with no job arriving or ending.
TICK_S = 1800
# After this much work a job has been seen to work steadily, and to have safe points for a pause.
SEEN_S = 1.5
WARM_S = 120
TEST_S = 600


class End(Enum):
    DONE = auto()
    OUT_OF_MEMORY = auto()
    PREEMPTED = auto()


@dataclass(slots=True, kw_only=True)
class RunningAttempt:
    job: Job
    gpus: tuple[int, ...]
    reserved_mib: int | None
    started_at: float
    grows: bool = False  # it is not capped at its reservation, but may use its share of the unpromised room
    short: bool = False
    need_mib: int = 0  # 0 until it touches its cards
    done_s: float = 0  # of its solo duration
    speed: float = 1
    paused_for: int | None = None
    paused_at: float = 0
    paused_s: float = 0
    preempted: bool = False

    @property
    def resting_mib(self) -> int:
        return round(CONTEXT_MIB + RESTING_SHARE * max(0, self.need_mib - CONTEXT_MIB))

    @property
    def wanted_mib(self) -> int:
        """What this part of its work needs."""
        return self.job.peak_mib if self.done_s >= LATE_FROM * self.job.duration_s else self.job.mem_mib

    @property
    def used_mib(self) -> int:
        return self.need_mib if self.paused_for is None else self.resting_mib


class Scheduler(Protocol):
    def submit(self, job: Job, now: float) -> None: ...

    def elapse(self, runs: Sequence[RunningAttempt], now: float, later: float) -> None: ...

    def end(self, run: RunningAttempt, now: float, end: End) -> None:
        """A job that is not done is to be run again, from its beginning."""

    def start(self, runs: Sequence[RunningAttempt], now: float) -> list[RunningAttempt]:
        """It may also pause, resume, resize and preempt the attempts that run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    mean_completion_s: float
    mean_slowdown: float
    worst_wait_s: float
    last_end_s: float
    restarts: int
    test_wait_s: float  # the mean wait of jobs under ten minutes; NaN if there are none
    long_completion_s: float  # the mean of jobs over a day; likewise


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [math.nan])


def replay(jobs: Sequence[Job], scheduler: Scheduler, outside_mib: int = 0) -> Result:
    """Run every job to its end. `outside_mib` of GPU 0 is held by an idle process outside the queue."""
    arriving = deque(jobs)
    runs: list[RunningAttempt] = []
    ended: list[tuple[RunningAttempt, float]] = []
    now, restarts = 0.0, 0
    while len(ended) < len(jobs):
        _set_speeds(runs)
        due = [_next_event(run, now) for run in runs]
        later = min([*(at for at, _ in due), arriving[0].submit_s if arriving else math.inf, now + TICK_S])
        scheduler.elapse(runs, now, later)
        for run in runs:
            run.done_s += (later - now) * run.speed
            run.paused_s += (later - now) * (run.paused_for is not None)
        now = later
        for run, (at, done_s) in list(zip(runs, due, strict=True)):
            if at <= now and (end := _reach(run, done_s, runs, outside_mib)):
                runs.remove(run)
                scheduler.end(run, now, end)
                restarts += end is not End.DONE
                if end is End.DONE:
                    ended.append((run, now))
        while arriving and arriving[0].submit_s <= now:
            scheduler.submit(arriving.popleft(), now)
        runs += scheduler.start(runs, now)
        if not runs and not arriving and len(ended) < len(jobs):
            raise ValueError(f"{len(jobs) - len(ended)} jobs do not start on an empty machine")
    return Result(
        mean_completion_s=fmean(at - run.job.submit_s for run, at in ended),
        mean_slowdown=fmean(max(1, (at - run.job.submit_s) / max(run.job.duration_s, 60)) for run, at in ended),
        worst_wait_s=max(run.started_at - run.job.submit_s for run, _ in ended),
        last_end_s=now,
        restarts=restarts,
        test_wait_s=_mean(run.started_at - run.job.submit_s for run, _ in ended if run.job.duration_s < TEST_S),
        long_completion_s=_mean(at - run.job.submit_s for run, at in ended if run.job.duration_s > DAY),
    )


def _next_event(run: RunningAttempt, now: float) -> tuple[float, float]:
    """When it next changes, and how much of its work is done by then."""
    job = run.job
    if run.preempted:
        return now, run.done_s
    if not run.need_mib:
        return run.started_at + job.warmup_s, 0
    marks = [SEEN_S, *([WARM_S] if run.grows else []), *([LATE_FROM * job.duration_s] if job.late_mib else [])]
    done_s = min([job.duration_s, *(mark for mark in marks if mark > run.done_s)])
    return now + max(0, done_s - run.done_s) / run.speed if run.speed else math.inf, done_s


def _reach(run: RunningAttempt, done_s: float, runs: Sequence[RunningAttempt], outside_mib: int) -> End | None:
    job, run.done_s = run.job, done_s
    if run.preempted:
        return End.PREEMPTED
    if run.need_mib and done_s >= job.duration_s:
        return End.DONE
    need_mib = run.wanted_mib
    if need_mib > run.need_mib and need_mib > _limit_mib(run, runs, outside_mib):
        return End.OUT_OF_MEMORY
    run.need_mib = need_mib
    return None


def _limit_mib(run: RunningAttempt, runs: Sequence[RunningAttempt], outside_mib: int) -> int:
    def room(held: Iterable[tuple[RunningAttempt, int]]) -> int:
        others = [(other, mib) for other, mib in held if other is not run]
        return min(
            CAPACITY_MIB - outside_mib * (gpu == 0) - sum(mib for other, mib in others if gpu in other.gpus)
            for gpu in run.gpus
        )

    cap_mib = run.reserved_mib or CAPACITY_MIB
    if run.grows:
        promised = [
            (other, max(other.used_mib, 0 if other.paused_for is not None else other.reserved_mib or CAPACITY_MIB))
            for other in runs
        ]
        sharing = max(sum(gpu in other.gpus for other in runs) for gpu in run.gpus)
        cap_mib += max(0, room(promised) - cap_mib) // sharing
    return min(cap_mib, room((other, other.used_mib) for other in runs))


def _set_speeds(runs: Sequence[RunningAttempt]) -> None:
    """Jobs on one card split its time once they want more than all of it. The slowest card sets the pace."""
    working = [run for run in runs if run.need_mib and run.paused_for is None]
    speeds = []
    for gpu in range(GPUS):
        jobs = [run.job for run in working if gpu in run.gpus]
        speeds.append(SHARED_SPEED / max(1, sum(job.util for job in jobs) / 100) if len(jobs) > 1 else 1)
    for run in runs:
        run.speed = 0
    for run in working:
        run.speed = min(speeds[gpu] for gpu in run.gpus)
