"""Predicts a job's duration, from its time limit and from earlier runs of its program."""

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
# Runs with other arguments show a program to be short only if there are this many.
MIN_SHORT_RUNS = 5


class Duration(NamedTuple):
    seconds: float
    reliable: bool  # based on a time limit or on runs of the same program, so it can be shown to users


def limit_s(job: WaitingJob | RunningJob, snapshot: Snapshot) -> float:
    return time_limit(job.resources, job.user, job.groups, snapshot.rules) or math.inf


def age_s(job: RunningJob, now: float) -> float:
    """How long it has run, pauses left out."""
    return max(0, now - job.started_at - job.paused_s)


def _guessed_short_s(job: WaitingJob | RunningJob, snapshot: Snapshot) -> float | None:
    """How long its earlier runs took at most, if they were all short and not all were cut off."""
    program = snapshot.estimator.program(job.signature)
    runs = program.seconds_by_command.get(job.signature.command)
    finished = job.signature.command in program.finished
    if not runs and not job.resources.time_s and len(program.seconds) >= MIN_SHORT_RUNS:
        runs, finished = program.seconds, bool(program.finished)
    return runs[-1] if runs and finished and runs[-1] <= snapshot.rules.short_s else None


def is_short(job: WaitingJob, snapshot: Snapshot) -> bool:
    if limit_s(job, snapshot) <= snapshot.rules.short_s:
        return True
    return job.may_guess and _guessed_short_s(job, snapshot) is not None


def is_still_short(job: RunningJob, snapshot: Snapshot, now: float) -> bool:
    if limit_s(job, snapshot) <= snapshot.rules.short_s:
        return True
    return age_s(job, now) <= (_guessed_short_s(job, snapshot) or -1)


def will_pause(job: WaitingJob, snapshot: Snapshot) -> bool:
    """Whether it can be expected to pause for a short job, once it runs."""
    runs = [run for run in snapshot.estimator.program(job.signature).past_runs if run.representative]
    return bool(runs and snapshot.rules.pause_percent) and not job.resources.no_pause and runs[-1].pausable


def duration(job: WaitingJob, snapshot: Snapshot) -> Duration:
    runs, reliable = _runs_like(job, snapshot)
    limit = limit_s(job, snapshot)
    if not runs:
        return Duration(limit, True) if job.resources.time_s else Duration(min(limit, UNKNOWN_S), False)
    return Duration(min(limit, sum(runs) / len(runs)), reliable)


def time_left(job: RunningJob, snapshot: Snapshot, now: float) -> Duration:
    age = age_s(job, now)
    runs, reliable = _runs_like(job, snapshot)
    limit = max(0, limit_s(job, snapshot) - age)
    if longer := runs[bisect_right(runs, age) :]:
        return Duration(min(limit, sum(longer) / len(longer) - age), reliable)
    # With nothing better to go on, a job is assumed to be halfway through.
    return Duration(limit, True) if job.resources.time_s or limit < age else Duration(age, False)


def end_is_known(job: RunningJob, snapshot: Snapshot, now: float) -> bool:
    """Runs with other arguments do not count: one script serves for tests of a minute and for runs of a week."""
    same = snapshot.estimator.program(job.signature).seconds_by_command.get(job.signature.command)
    return limit_s(job, snapshot) < math.inf or bool(same and age_s(job, now) < same[-1])


def _runs_like(job: WaitingJob | RunningJob, snapshot: Snapshot) -> tuple[Sequence[float], bool]:
    """Durations, shortest first, and whether they are of the job's own program."""
    program = snapshot.estimator.program(job.signature)
    if same := program.seconds_by_command.get(job.signature.command):
        return same, True
    if job.resources.time_s:
        # The owner's --time is a better guide than runs with other arguments.
        return (), False
    if program.seconds:
        return program.seconds, True
    others = snapshot.estimator.all_programs(job.user).seconds
    return others if len(others) >= MIN_OTHER_RUNS else (), False
