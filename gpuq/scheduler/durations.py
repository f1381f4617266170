"""How long jobs are likely to take, from `--time` and from earlier runs."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from gpuq.scheduler.admission import time_limit
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob

# Taken for a job about which nothing is known, when it asks to pass another.
UNKNOWN_S = 3600
# Fewer runs than this say nothing about a person's other programs.
HABIT_RUNS = 5


class Guess(NamedTuple):
    seconds: float
    founded: bool  # on a time limit or on runs of the same program, so fit to show to a user


def duration(job: WaitingJob, snapshot: Snapshot) -> Guess:
    runs, founded = _runs_like(job, snapshot)
    limit = time_limit(job.resources, job.user, job.groups, snapshot.rules) or math.inf
    if not runs:
        return Guess(limit, True) if job.resources.time_s else Guess(min(limit, UNKNOWN_S), False)
    return Guess(min(limit, sum(runs) / len(runs)), founded)


def time_left(job: RunningJob, snapshot: Snapshot, now: float) -> Guess:
    age = max(0, now - job.started_at)
    runs, founded = _runs_like(job, snapshot)
    limit = max(0, (time_limit(job.resources, job.user, job.groups, snapshot.rules) or math.inf) - age)
    if longer := runs[bisect_right(runs, age) :]:
        return Guess(min(limit, sum(longer) / len(longer) - age), founded)
    # With nothing better to go on, a job is taken to be halfway through.
    return Guess(limit, True) if job.resources.time_s or limit < age else Guess(age, False)


def _runs_like(job: WaitingJob | RunningJob, snapshot: Snapshot) -> tuple[Sequence[float], bool]:
    """Durations, shortest first, and whether they are of the job's own program."""
    program = snapshot.estimator.program(job.signature)
    if same := program.seconds_by_words.get(job.signature.words):
        return same, True
    if job.resources.time_s:
        # The owner knows more about these arguments than runs with others can tell.
        return (), False
    if program.seconds:
        return program.seconds, True
    habits = snapshot.estimator.habits(job.user).seconds
    return habits if len(habits) >= HABIT_RUNS else (), False
