"""The hook by itself, with the test in the daemon's place."""

import json
import os
import signal
import time

import pytest

from gpuq.caps.pauses import Order, read_pause_reports, remove_order, write_order
from tests.box import CAPACITY_MIB, CONTEXT_MIB, DEADLINE_S, simjob, until
from tests.caps.jobs import HOOK_PYTHON, environment_for
from tests.pausing.jobs import goes_on, steps, training

UUID = "from ctypes import *; uuid = CDLL('libcuda.so.1').sim_uuid; uuid.restype = c_char_p; print(uuid(0).decode())"


class Job:
    def __init__(self, box):
        self.box, self.order, self.peaks = box, str(box.folder / "order"), box.folder / "peaks"
        self.peaks.mkdir()
        self.processes = []
        self.uuid = box.popen(HOOK_PYTHON, "-c", UUID).communicate()[0].strip()

    def start(self, name, kind="plain", mib=8000, **variables):
        gpu = {"gpus": [0], "uuids": [self.uuid], "reserved_mib": None, "peaks_folder": str(self.peaks)}
        environment = environment_for(self.box.environment, **gpu) | {"GPUQ_JOB_PAUSE": self.order} | variables
        self.processes.append(self.box.popen(HOOK_PYTHON, *training(name, kind, mib)[1:], env=environment))
        goes_on(self.box, name)
        return self.processes[-1]

    def pause(self, seconds=600):
        write_order(self.order, Order(until_s=time.monotonic() + seconds, note="paused"))

    def stopped(self):
        reports = read_pause_reports(str(self.peaks), os.getuid(), [process.pid for process in self.processes])
        return sum(report.stopped for report in reports.values())


@pytest.fixture
def job(make_box):
    return Job(make_box([11264]))


def test_with_no_daemon_it_goes_on_once_the_order_has_lapsed_and_the_room_is_back(job):
    job.start("a")
    job.pause()
    until(job.stopped, "the pause")
    outsider, made = job.box.outsider(0, simjob(6000, spike_mib=0)), steps(job.box, "a")
    job.pause(seconds=0)
    job.box.outsider(0, simjob(500, seconds=1, spike_mib=0)).wait()  # so that time passes on the machine
    assert job.stopped() and steps(job.box, "a") == made
    outsider.kill()
    goes_on(job.box, "a")


def test_it_does_not_wait_for_a_cache_that_it_is_no_longer_allowed(job):
    """A neighbour that came meanwhile has a right to that room, and may stay for days."""
    allowance = job.box.folder / "allowance"
    allowance.write_text(json.dumps({job.uuid: 11000}))
    job.start("a", "trial", 2000, GPUQ_JOB_ALLOWANCE=str(allowance), GPUQ_JOB_CONTEXT_MIB=str(CONTEXT_MIB))
    job.pause()
    until(job.stopped, "the pause")
    allowance.write_text(json.dumps({job.uuid: 3000}))
    job.box.outsider(0, simjob(CAPACITY_MIB - 3000, spike_mib=0))
    remove_order(job.order)
    goes_on(job.box, "a")


def test_with_no_daemon_a_handled_sigterm_and_ctrl_c_still_reach_it(job):
    handles, plain = job.start("a", "checkpoint", 1000), job.start("b", "plain", 1000)
    job.pause()
    until(lambda: job.stopped() == 2, "both processes to pause")
    handles.terminate()
    assert "wrote a checkpoint" in handles.communicate(timeout=DEADLINE_S)[0] and job.stopped() == 1
    plain.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in plain.communicate(timeout=DEADLINE_S)[1] and not job.stopped()


def test_a_rank_does_not_wait_for_long_without_the_others(job):
    """The other rank might be in a collective."""
    job.start("a", RANK="0", WORLD_SIZE="2")
    job.pause()
    made = steps(job.box, "a")
    until(lambda: job.stopped() or steps(job.box, "a") > made + 1, "it to give up")
    assert not job.stopped()
    remove_order(job.order)
    goes_on(job.box, "a")
