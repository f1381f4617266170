"""How a job's record changes when an attempt starts and when it ends."""

from itertools import takewhile

from gpuq.models.attempt_files import ResultFile
from gpuq.models.job import NONE_DROPPED, Attempt, Dropped, Job, Result, Stop, Trouble
from gpuq.models.states import Reason, State

KEPT_INTERRUPTED = 20
# A job that is requeued this soon after its start, more often in a row than this, waits ever longer for its next.
BRIEF_S, FREE_REQUEUES, LONGEST_DELAY_S = 30, 3, 300


def started(job: Job, attempt: Attempt) -> Job:
    return job.but(state=State.RUNNING, attempts=(*job.attempts, attempt), front=False)


def with_ended_attempt(job: Job, ending: ResultFile, notes: tuple[str, ...]) -> Job:
    result, stop = ending.result, job.attempt.stop
    # The cancel came after the worker had decided on another attempt.
    if result.again and stop and stop.reason is Reason.CANCELLED:
        result = Result(state=State.CANCELLED, reason=stop.reason, message=stop.message, exit_code=result.exit_code)
    elif stop and stop.reason is Reason.REQUEUED and result.again != "wait" and not _is_requeued(result):
        result = requeued(stop).but(exit_code=result.exit_code)  # likewise, but it was promised another attempt
    notes += ending.notes
    return job.with_attempt(job.attempt.but(ended_at=ending.ended_at, usage=ending.usage, result=result, notes=notes))


def requeued(stop: Stop) -> Result:
    return Result(state=State.FAILED, reason=stop.reason, message=stop.message, again="requeue")


def _is_requeued(result: Result | None) -> bool:
    return result is not None and result.reason is Reason.REQUEUED


def after_attempt(job: Job, held: bool) -> Job:
    """Queues the job again, or ends it as its last attempt ended. `held` says that its sweep is on hold."""
    result, ended_at = job.attempt.result, job.attempt.ended_at
    assert result and ended_at is not None
    waiting = State.HELD if held or result.again == "hold" else State.QUEUED
    if result.again == "wait":  # nothing ran, so it does not count as an attempt
        trouble = Trouble(since=job.trouble.since if job.trouble else ended_at, message=str(result.message))
        return job.but(state=waiting, attempts=job.attempts[:-1], trouble=trouble)
    job = job.but(trouble=None) if job.trouble else job
    if job.attempt.interrupted:
        job = _with_oldest_dropped(job)
        # Only a preempted job keeps its place. The others have had their turn.
        job = job if result.reason is Reason.PREEMPTED else job.but(queued_at=ended_at)
        if (excess := brief_requeues(job) - FREE_REQUEUES) > 0:
            job = job.but(begin_at=ended_at + min(2**excess, LONGEST_DELAY_S))
    if result.again:
        return job.but(state=waiting, front=result.reason is Reason.CROWDED_OUT)
    return job.ended_as(result, ended_at)


def brief_requeues(job: Job) -> int:
    """How many of its latest attempts in a row were requeued almost at once."""
    brief = takewhile(lambda each: _is_requeued(each.result) and each.seconds(0) < BRIEF_S, reversed(job.attempts))
    return len(list(brief))


def _with_oldest_dropped(job: Job) -> Job:
    """Attempts that failed stay, since --retries and the limit on restarts bound their number."""
    places = [place for place, attempt in enumerate(job.attempts) if attempt.interrupted]
    if len(places) <= KEPT_INTERRUPTED:
        return job
    attempts, sums = list(job.attempts), job.dropped or NONE_DROPPED
    oldest = attempts.pop(places[0])
    assert oldest.result
    dropped = Dropped(
        attempts=sums.attempts + 1,
        continuations=sums.continuations + (oldest.result.again == "continue"),
        seconds=sums.seconds + oldest.run_s(0),
        gpu_s=sums.gpu_s + oldest.share * oldest.run_s(0),
    )
    return job.but(attempts=tuple(attempts), dropped=dropped)
