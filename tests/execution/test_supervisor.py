"""The limits and the stop sequence, with no process and no clock."""

import os
import signal
import time
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from gpuq.caps.pauses import PauseReport
from gpuq.execution.supervisor import RAM_POLL_S, Supervisor
from gpuq.models.attempt_files import ControlFile, Pausing
from gpuq.models.job import Stop
from gpuq.models.request import Batch, EarlySignal, Resources
from gpuq.models.states import Reason
from gpuq.models.usage import Usage
from tests.scheduler.attempts import job

GRACE_S = 30
CANCEL = Stop(reason=Reason.CANCELLED, message="cancelled by ann")
TERM, KILL = [signal.SIGTERM, signal.SIGCONT], [signal.SIGKILL]


class OneProcess:
    def __init__(self):
        self.received = []
        self.leader = SimpleNamespace(pid=0, signal=self.received.append)

    def find(self):
        return [SimpleNamespace(id=self.leader)]

    def signal(self, *numbers):
        self.received += numbers


def supervising(record=None, is_over_ram=None):
    processes = OneProcess()
    return Supervisor(record or job(), processes, GRACE_S, "/nonexistent", is_over_ram), processes.received


def warned_ahead(seconds):
    batch = Batch(signal=EarlySignal(number=signal.SIGUSR1, before_s=seconds, to_shell=True))
    return job(command=job().command.but(batch=batch))


def test_the_time_limit_gives_sigterm_then_the_grace_then_sigkill():
    supervisor, received = supervising()
    limit = ControlFile(time_s=100)
    assert (supervisor.step(limit, 40), received) == (60, [])
    assert (supervisor.step(limit, 100), received, supervisor.stop.reason) == (GRACE_S, TERM, Reason.TIMEOUT)
    supervisor.step(limit, 100 + GRACE_S)
    assert received == TERM + KILL


def test_a_limit_that_is_extended_in_time_holds():
    supervisor, received = supervising()
    supervisor.step(ControlFile(time_s=100), 99)
    assert (supervisor.step(ControlFile(time_s=200), 150), received) == (50, [])


def test_what_a_finished_job_left_behind_is_stopped_without_changing_its_result():
    supervisor, received = supervising()
    supervisor.terminate(None, 5)
    supervisor.step(ControlFile(time_s=6, stop=CANCEL), 7)
    assert (supervisor.stop, received) == (None, TERM)


def test_a_job_over_its_ram_gets_no_grace():
    used_mib = [900]
    supervisor, received = supervising(job(resources=Resources(ram_mib=1000)), lambda limit: used_mib[0] > limit)
    assert (supervisor.step(ControlFile(), 1), received) == (RAM_POLL_S, [])
    used_mib[0] = 1100
    supervisor.step(ControlFile(), 2)
    assert (supervisor.stop.reason, received) == (Reason.OUT_OF_RAM, KILL)


def test_the_early_signal_comes_once_even_if_another_supervisor_takes_over():
    limit = ControlFile(time_s=100)
    supervisor, received = supervising(warned_ahead(30))
    assert supervisor.step(limit, 0) == 70
    assert (supervisor.step(limit, 70), supervisor.step(limit, 80), received) == (30, 20, [signal.SIGUSR1])
    for taken_over_at_s, sent in ((60, [signal.SIGUSR1]), (75, [])):
        supervisor, received = supervising(warned_ahead(30))
        for now_s in (taken_over_at_s, 80):
            supervisor.step(limit, now_s)
        assert received == sent


@given(st.lists(st.tuples(st.floats(0, 40), st.none() | st.floats(1, 200), st.booleans()), max_size=12))
def test_whatever_the_orders_there_is_one_sigterm_and_a_whole_grace_before_sigkill(steps):
    (supervisor, received), now_s, terminated_at_s = supervising(), 0, None
    for gap_s, limit_s, cancelled in steps:
        now_s += gap_s
        assert supervisor.step(ControlFile(time_s=limit_s, stop=CANCEL if cancelled else None), now_s) > 0
        if terminated_at_s is None and (cancelled or (limit_s and now_s >= limit_s)):
            terminated_at_s = now_s
        assert received.count(signal.SIGTERM) == (terminated_at_s is not None)
        assert (signal.SIGKILL in received) == (terminated_at_s is not None and now_s >= terminated_at_s + GRACE_S)


def test_a_pause_puts_off_the_time_limit_and_its_warning():
    supervisor, received = supervising(warned_ahead(10))
    assert supervisor.step(ControlFile(time_s=100), 0) == 90
    paused = ControlFile(time_s=100, usage=Usage(paused_s=500))
    assert (supervisor.step(paused, 550), received) == (40, [])
    assert (supervisor.step(paused, 590), received) == (10, [signal.SIGUSR1])
    supervisor.step(paused, 600)
    assert received == [signal.SIGUSR1, *TERM]


def test_a_pause_still_counts_once_a_paused_process_has_died(tmp_path):
    """The worker may hear of the death before the daemon has told it how long the pause has been."""
    processes, record = OneProcess(), job()
    record = record.but(account=record.account.but(uid=os.getuid()))
    supervisor = Supervisor(record, processes, GRACE_S, str(tmp_path), None)
    (tmp_path / "0.pause").write_bytes(PauseReport(seen_s=0, kept={}, stopped=True).encode())
    began_s = time.monotonic() - 1000
    control = ControlFile(time_s=100, pausing=Pausing(began_s=began_s, asked_s=began_s, counted_s=began_s, pids=(0,)))
    supervisor.step(control, 1010)
    processes.leader.pid = 1
    supervisor.step(control, 1011)
    assert (supervisor.stop, processes.received) == (None, [])
