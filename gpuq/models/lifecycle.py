"""How a job's record changes when an attempt starts and when it ends."""

from gpuq.models.attempt_files import ResultFile
from gpuq.models.job import Attempt, Job, Result, Trouble
from gpuq.models.states import Reason, State


def started(job: Job, attempt: Attempt) -> Job:
    return job.but(state=State.RUNNING, attempts=(*job.attempts, attempt), front=False)


def with_ended_attempt(job: Job, ending: ResultFile, notes: tuple[str, ...]) -> Job:
    result, stop = ending.result, job.attempt.stop
    # The cancel came after the worker had decided on another attempt.
    if result.again and stop and stop.reason is Reason.CANCELLED:
        result = Result(state=State.CANCELLED, reason=stop.reason, message=stop.message, exit_code=result.exit_code)
    notes += ending.notes
    return job.with_attempt(job.attempt.but(ended_at=ending.ended_at, usage=ending.usage, result=result, notes=notes))


def after_attempt(job: Job, held: bool) -> Job:
    """Queues the job again, or ends it as its last attempt ended. `held` says that its sweep is on hold."""
    result, ended_at = job.attempt.result, job.attempt.ended_at
    assert result and ended_at is not None
    waiting = State.HELD if held else State.QUEUED
    if result.again == "wait":  # nothing ran, so it does not count as an attempt
        trouble = Trouble(since=job.trouble.since if job.trouble else ended_at, message=str(result.message))
        return job.but(state=waiting, attempts=job.attempts[:-1], trouble=trouble)
    job = job.but(trouble=None) if job.trouble else job
    if result.again:
        return job.but(state=waiting, front=result.reason is Reason.CROWDED_OUT)
    return job.ended_as(result, ended_at)
