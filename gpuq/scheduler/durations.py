"""How long jobs are likely to take, from `--time` and from earlier runs."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from gpuq.scheduler.admission import time_limit
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob

# Backfill assumes this duration for a job with no time limit and no history.
UNKNOWN_S = 3600
# Fewer runs than this say nothing about a person's other programs.
MIN_OTHER_RUNS = 5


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
