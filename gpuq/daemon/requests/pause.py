"""Pausing by hand."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.guests import refuse_to_prolong
from gpuq.daemon.lookup import Lookup, job_of
from gpuq.daemon.pauses import POLL_S, Pauses
from gpuq.daemon.requests.change import JobChanges
from gpuq.daemon.run import RunningAttempt
from gpuq.errors import Refused
from gpuq.models.job import Job
from gpuq.models.sweep import Sweep
from gpuq.protocol import Message, Pause, Release
from gpuq.units import format_duration, format_size

# The answer waits this long to say what the job still holds.
ANSWER_S = 2


@dataclass
class HandPauses:
    lookup: Lookup
    attempts: Attempts
    pauses: Pauses
    changes: JobChanges

    async def pause(self, caller: Caller, request: Pause) -> Message:
        subjects = (await self.lookup.find_all(request.ids)).values()
        runs = [self._pausable(caller, subject) for subject in subjects]
        for run in runs:
            # Its owner must not turn an administrator's pause into one of their own.
            earlier = run.control.pausing.by if run.control.pausing and not run.control.pausing.resumed else None
            self.pauses.ask(run, None, by=earlier if caller.owns(run.job) else caller.account.name)
        deadline = time.monotonic() + ANSWER_S
        while any(self._is_coming(run) for run in runs) and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        return Message(text=" ".join(map(self._outcome, runs)))

    def _pausable(self, caller: Caller, subject: Job | Sweep) -> RunningAttempt:
        caller.must_own(job_of(subject))
        if subject.ended_at:
            raise Refused(f"Job {subject.id} has ended, so there is nothing to pause.")
        if isinstance(subject, Sweep):
            raise Refused(f"{subject.id} is a sweep: pause its running jobs by their ids, and `gpuq hold` the rest.")
        if not (run := self.attempts.by_job.get(subject.id)):
            raise Refused(f"Job {subject.id} is not running: `gpuq hold {subject.id}` keeps it from starting.")
        if obstacle := self.pauses.obstacle(run):
            raise Refused(f"Job {subject.id} cannot pause now, because {obstacle}: `gpuq cancel` stops it.")
        refuse_to_prolong(run, self.attempts.all, "it cannot pause: let it end, or `gpuq cancel` it")
        if caller.owns(subject) and self.pauses.by_hand_left_s(run) <= 0:
            paused = format_duration(run.control.usage.paused_by_hand_s)
            raise Refused(f"Job {subject.id} has been paused by hand for {paused}: jobs.max_pause allows no more.")
        return run

    def _is_coming(self, run: RunningAttempt) -> bool:
        return self.attempts.is_running(run) and not _held_mib(run)

    def _outcome(self, run: RunningAttempt) -> str:
        job_id, pausing = run.job.id, run.control.pausing
        if not self.attempts.is_running(run):
            return f"Job {job_id} stopped running before it could pause: see `gpuq show {job_id}`."
        until = f"until `gpuq release {job_id}`"
        if not (pausing and pausing.by):
            until += f", or for {format_duration(self.pauses.by_hand_left_s(run))}"
        if not (held_mib := _held_mib(run)):
            return f"Job {job_id} will pause at the end of its step, {until}."
        return f"Paused job {job_id} {until}; it still holds {format_size(max(held_mib.values()))}."

    async def release(self, caller: Caller, request: Release) -> Message:
        """Ends the pauses of those that run, and the holds of the rest."""
        runs = {job_id: run for job_id in request.ids if (run := self.attempts.by_job.get(job_id)) and _paused(run)}
        for run in runs.values():
            _check_release(caller, run)
        rest = tuple(any_id for any_id in request.ids if any_id not in runs)
        sentences = [(await self.changes.release(caller, Release(ids=rest))).text] if rest or not runs else []
        for run in filter(self.attempts.is_running, runs.values()):
            self.pauses.release(run)
        return Message(text=" ".join([*sentences, *_released(list(runs))]))


def _held_mib(run: RunningAttempt) -> dict[int, int] | None:
    return run.control.pausing.held_mib if run.control.pausing else None


def _paused(run: RunningAttempt) -> bool:
    return run.control.pausing is not None


def _check_release(caller: Caller, run: RunningAttempt) -> None:
    caller.must_own(run.job)
    pausing = run.control.pausing
    assert pausing
    if pausing.for_job and not pausing.resumed:
        raise Refused(
            f"Job {run.job.id} paused for job {pausing.for_job}, and goes on by itself once its room is free."
        )
    if pausing.by and not pausing.resumed and not caller.is_admin:
        raise Refused(f"Job {run.job.id} was paused by {pausing.by}: ask an administrator to release it.")


def _released(ids: Sequence[int]) -> list[str]:
    return [f"Released job {job_id}: it goes on as soon as its room is free." for job_id in ids]
