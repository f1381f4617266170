"""What an interrupted attempt does to a job's record, and what is learned from it."""

import pytest

from gpuq.daemon.scheduler_inputs import run_stats_of
from gpuq.execution.exit_classification import Exit, classify_exit, timed_out
from gpuq.models import lifecycle
from gpuq.models.attempt_files import ControlFile, ResultFile
from gpuq.models.job import Result, Stop
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage

from .attempts import attempt, job

PREEMPTED, REQUEUED = (Stop(reason=reason, message="") for reason in (Reason.PREEMPTED, Reason.REQUEUED))


def after(record, stop=None, code=0, seconds=100):
    now = record.attempt.ended_at if record.attempts else 0
    record = lifecycle.started(record, attempt(started_at=now))
    result = classify_exit(record, Exit(code=code, seconds=seconds, stop=stop), ControlFile(), Usage())
    ending = ResultFile(ended_at=now + seconds, result=result, usage=Usage())
    return lifecycle.after_attempt(lifecycle.with_ended_attempt(record, ending, ()), held=False)


def test_a_record_stays_small_and_keeps_its_counts():
    record = after(job(attempts=(), retries=1, continuations=500), code=1)
    for _ in range(500):
        record = after(after(record, PREEMPTED), timed_out(100))
    assert (record.state, record.attempt_id) == (State.QUEUED, "7-1002")
    assert len(record.attempts) == 1 + lifecycle.KEPT_INTERRUPTED
    assert after(record, timed_out(100)).state is State.FAILED
    assert after(record, code=1).state is State.FAILED
    assert run_stats_of(record) is None
    assert run_stats_of(after(record)).seconds == 1001 * 100


def test_only_a_preempted_job_keeps_its_place_and_only_a_hasty_one_is_delayed():
    fresh = job(attempts=())
    assert [after(fresh, stop).queued_at for stop in (PREEMPTED, REQUEUED)] == [0, 100]
    delays, preempted, requeued = [], fresh, fresh
    for _ in range(30):
        preempted, requeued = after(preempted, PREEMPTED, seconds=1), after(requeued, REQUEUED, seconds=1)
        delays.append(requeued.free_at - requeued.attempt.ended_at)
    assert (delays[:6], delays[-1], preempted.begin_at) == ([0, 0, 0, 2, 4, 8], 300, None)


@pytest.mark.parametrize(("stop", "state"), [(PREEMPTED, State.SUCCEEDED), (REQUEUED, State.QUEUED)])
def test_an_order_that_comes_after_the_job_has_ended_by_itself(stop, state):
    record = job(attempts=(attempt(stop=stop),))
    ending = ResultFile(ended_at=100, result=Result(state=State.SUCCEEDED, exit_code=0), usage=Usage())
    assert lifecycle.after_attempt(lifecycle.with_ended_attempt(record, ending, ()), held=False).state is state
