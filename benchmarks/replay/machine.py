"""Four GPUs in virtual time."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from benchmarks.replay.streams import Job

GPUS = 4
CAPACITY_MIB = 11172
SHARED_SPEED = 0.96
# A policy may change its mind as time passes, with no job arriving or ending.
TICK_S = 1800


@dataclass(slots=True, kw_only=True)
class RunningAttempt:
    job: Job
    gpus: tuple[int, ...]
    reserved_mib: int | None
    started_at: float
    on_cards: bool = False
    done_s: float = 0  # of its solo duration
    speed: float = 1


class Scheduler(Protocol):
    def submit(self, job: Job, now: float) -> None: ...

    def elapse(self, runs: Sequence[RunningAttempt], now: float, later: float) -> None: ...

    def end(self, run: RunningAttempt, now: float, out_of_memory: bool) -> None:
        """A job that ran out of memory is to be run again."""

    def start(self, runs: Sequence[RunningAttempt], now: float) -> list[RunningAttempt]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    mean_completion_s: float
    mean_slowdown: float
    worst_wait_s: float
    last_end_s: float
    out_of_memory: int


def replay(jobs: Sequence[Job], scheduler: Scheduler, outside_mib: int = 0) -> Result:
    """Run every job to its end. `outside_mib` of GPU 0 is held by an idle process outside the queue."""
    arriving = deque(jobs)
    runs: list[RunningAttempt] = []
    ended: list[tuple[RunningAttempt, float]] = []
    now, out_of_memory = 0.0, 0
    while len(ended) < len(jobs):
        _set_speeds(runs)
        due = [_next_event(run, now) for run in runs]
        later = min([*due, arriving[0].submit_s if arriving else math.inf, now + TICK_S])
        scheduler.elapse(runs, now, later)
        for run in runs:
            run.done_s += (later - now) * run.speed * run.on_cards
        now = later
        for run in [run for run, at in zip(runs, due, strict=True) if at <= now]:
            if not run.on_cards and _has_memory(run, runs, outside_mib):
                run.on_cards = True
                continue
            runs.remove(run)
            scheduler.end(run, now, out_of_memory=not run.on_cards)
            if run.on_cards:
                ended.append((run, now))
            else:
                out_of_memory += 1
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
        out_of_memory=out_of_memory,
    )


def _next_event(run: RunningAttempt, now: float) -> float:
    if not run.on_cards:
        return run.started_at + run.job.warmup_s
    return now + max(0, run.job.duration_s - run.done_s) / run.speed


def _sharing(runs: Sequence[RunningAttempt], gpu: int) -> list[Job]:
    return [run.job for run in runs if run.on_cards and gpu in run.gpus]


def _has_memory(run: RunningAttempt, runs: Sequence[RunningAttempt], outside_mib: int) -> bool:
    """A job is capped at its reservation."""
    return run.job.mem_mib <= (run.reserved_mib or CAPACITY_MIB) and all(
        sum(job.mem_mib for job in _sharing(runs, gpu)) + outside_mib * (gpu == 0) + run.job.mem_mib <= CAPACITY_MIB
        for gpu in run.gpus
    )


def _set_speeds(runs: Sequence[RunningAttempt]) -> None:
    """Jobs on one card split its time once they want more than all of it. The slowest card sets the pace."""
    speeds = []
    for gpu in range(GPUS):
        jobs = _sharing(runs, gpu)
        speeds.append(SHARED_SPEED / max(1, sum(job.util for job in jobs) / 100) if len(jobs) > 1 else 1)
    for run in runs:
        run.speed = min(speeds[gpu] for gpu in run.gpus)
