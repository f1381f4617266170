"""Predicts a job's memory and duration, from what it declared and from earlier runs of its program."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from gpuq.scheduler.admission import suits, time_limit
from gpuq.scheduler.estimator import Peak, nearest
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob
from gpuq.text import count
from gpuq.units import format_size

MARGIN = 0.10
EXTRA_MARGIN = 0.25  # extra margin if only runs with other arguments are known, divided by their number
GROWTH = 2  # the factor by which a size grows after the job runs out of memory
WHOLE_FROM_RESTART = 3
WHOLE_ABOVE = 0.85  # of a card: the rest would be of no use to anyone
# Backfill assumes this duration for a job with no time limit and no history.
UNKNOWN_S = 3600
# Fewer runs than this say nothing about a person's other programs.
MIN_OTHER_RUNS = 5


class Need(NamedTuple):
    mib: int | None  # on each card; None for whole cards
    least_capacity_mib: int = 1  # for whole cards
    why: str = ""  # for an automatic size


def need_of(job: WaitingJob, snapshot: Snapshot) -> Need:
    if not job.resources.gpus:
        return Need(None)
    if not job.resources.auto_mem:
        return Need(job.resources.mem_mib)
    capacities = sorted([card.capacity_mib for card in snapshot.cards if suits(job.resources, card)])
    largest = min(capacities[-job.resources.gpus :], default=0)
    estimate = _estimate(job, snapshot)
    if job.failed_at_mib:
        why = f"it ran out of memory at {format_size(job.failed_at_mib)}"
        if job.restarts >= WHOLE_FROM_RESTART:
            return Need(None, max(1, largest), why)
        if estimate is None or estimate[0] < job.failed_at_mib * GROWTH:
            estimate = job.failed_at_mib * GROWTH, why
    if estimate is None:
        return Need(None, why="no run of this program has shown its peak yet")
    mib, why = estimate
    return Need(None, max(1, min(mib, largest)), why) if mib > largest * WHOLE_ABOVE else Need(mib, why=why)


def _estimate(job: WaitingJob, snapshot: Snapshot) -> tuple[int, str] | None:
    signature = job.signature
    peaks = snapshot.estimator.program(signature).peaks_near(signature.words)
    if warm := [
        Peak(other.signature.words, other.warm_peak_mib)
        for other in snapshot.running
        if other.user == job.user and other.warm_peak_mib and other.signature.program == signature.program
    ]:
        peaks = nearest(peaks + warm, signature.words)
    if not peaks:
        return None
    most = max([peak.mib for peak in peaks])
    if peaks[0].words == signature.words:
        return round(most * (1 + MARGIN)), f"the same command peaked at {format_size(most)}"
    why = f"{count(len(peaks), 'similar run')} peaked at up to {format_size(most)}"
    return round(most * (1 + MARGIN + EXTRA_MARGIN / len(peaks))), why


class Duration(NamedTuple):
    seconds: float
    reliable: bool  # based on a time limit or on runs of the same program, so it can be shown to users


def duration(job: WaitingJob, snapshot: Snapshot) -> Duration:
    runs, reliable = _runs_like(job, snapshot)
    limit = time_limit(job.resources, job.user, job.groups, snapshot.rules) or math.inf
    if not runs:
        return Duration(limit, True) if job.resources.time_s else Duration(min(limit, UNKNOWN_S), False)
    return Duration(min(limit, sum(runs) / len(runs)), reliable)


def time_left(job: RunningJob, snapshot: Snapshot, now: float) -> Duration:
    age = max(0, now - job.started_at)
    runs, reliable = _runs_like(job, snapshot)
    limit = max(0, (time_limit(job.resources, job.user, job.groups, snapshot.rules) or math.inf) - age)
    if longer := runs[bisect_right(runs, age) :]:
        return Duration(min(limit, sum(longer) / len(longer) - age), reliable)
    # With nothing better to go on, a job is assumed to be halfway through.
    return Duration(limit, True) if job.resources.time_s or limit < age else Duration(age, False)


def _runs_like(job: WaitingJob | RunningJob, snapshot: Snapshot) -> tuple[Sequence[float], bool]:
    """Durations, shortest first, and whether they are of the job's own program."""
    program = snapshot.estimator.program(job.signature)
    if same := program.seconds_by_words.get(job.signature.words):
        return same, True
    if job.resources.time_s:
        # The owner's --time is a better guide than runs with other arguments.
        return (), False
    if program.seconds:
        return program.seconds, True
    others = snapshot.estimator.all_programs(job.user).seconds
    return others if len(others) >= MIN_OTHER_RUNS else (), False
