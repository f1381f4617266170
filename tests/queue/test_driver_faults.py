"""Every fault of the simulated driver."""

import asyncio
import gc
import os
import signal
from contextlib import suppress

import psutil
import pytest

from gpuq.host.processes import kill_child
from gpuq.host.sampler import Sampler
from tests.box import GATE, alive, simjob, until


def unavailable(box):
    return [gpu.unavailable for gpu in box.status().gpus]


def test_a_lost_gpu_is_drained_alone_its_job_moves_and_it_comes_back(make_box):
    box = make_box([11264, 11264]).start()
    job = box.queue(simjob(1000), 2048)
    box.on_gpu(job)
    box.fault("lost-0")
    moved = box.when(job, lambda view: view.attempt == 2 and view.mem_mib, "to move")
    assert moved.gpus == (1,) and "GPU 0 failed under it" in moved.earlier[0]
    assert unavailable(box) == ["lost by the driver", None]
    pair = box.queue(["true"], 1024, gpus=2)
    box.fault("lost-0", on=False)
    assert box.ended(pair).state == "succeeded"


@pytest.mark.parametrize(("fault", "cause"), [("mismatch", "was upgraded"), ("no-driver", "no NVIDIA driver")])
def test_a_driver_that_goes_pauses_dispatch_and_does_not_burn_the_queue(make_box, fault, cause):
    box = make_box([11264, 11264]).start()
    old = box.queue(simjob(1000))
    box.on_gpu(old)
    box.fault(fault)
    jobs = [box.queue(simjob(1000, 0.1)) for _ in range(5)]
    until(lambda: any(cause in notice for notice in box.status().notices), "the notice")
    until(lambda: all(box.show(job).state == "queued" for job in jobs), "the queue to stand")
    assert cause in box.show(jobs[-1]).message and box.show(old).state == "running"
    box.fault(fault, on=False)
    assert [box.ended(job).state for job in jobs] == ["succeeded"] * 5


def test_a_hung_driver_leaves_status_cancel_and_logs_answering(make_box):
    box = make_box([11264], host={"driver_timeout": "2s"}).start()
    job, following = box.queue(["sh", "-c", "echo alive; sleep 600"]), box.queue(["true"])
    box.printed(job, "alive")
    box.fault("hang")
    until(lambda: "does not answer" in box.gpuq("status").stdout, "the notice")
    assert box.gpuq("logs", job).stdout == "alive\n"
    box.gpuq("cancel", job)
    assert box.ended(job).state == "cancelled" and box.show(following).state == "queued"
    box.fault("hang", on=False)
    assert box.ended(following).state == "succeeded"


@pytest.mark.parametrize("fault", ["old-driver", "no-process-util", "no-power", "fastest-first"])
def test_jobs_are_placed_and_measured_without_a_feature(make_box, fault):
    box = make_box([11264, 11264])
    box.fault(fault)
    job = box.start().queue(simjob(7000, util=40), 8192)
    view = box.when(job, lambda view: (view.mem_mib, view.util) == (7000, 40), "to be measured")
    assert (view.gpus, box.ledger()[0]["gpus"]) == ((0,), [0])
    assert (box.status().gpus[0].power_w is None) == (fault == "no-power")


@pytest.mark.parametrize("fault", ["no-process-memory", "foreign-pids"])
def test_memory_that_cannot_be_attributed_is_counted_once_and_kills_nothing(make_box, fault):
    box = make_box([11264])
    box.fault(fault)
    box.outsider(0, simjob(2000))
    first = box.start().queue(simjob(4000), 4096)
    until(lambda: len(box.ledger()) == 2 and box.show(first).peak_ram_mib, "the first to allocate")
    too_large, second = box.queue(["true"], 6000), box.queue(simjob(4000, 1), 4096, priority=1)
    assert box.ended(second).state == "succeeded"
    assert (box.show(first).state, box.show(too_large).state) == ("running", "queued")
    box.gpuq("cancel", first)
    assert box.ended(too_large).state == "succeeded"


@pytest.mark.parametrize("fault", ["exclusive-mode", "no-memory-info"])
def test_a_card_that_cannot_be_shared_runs_one_job_at_a_time(make_box, fault):
    box = make_box([11264])
    box.fault(fault)
    box.start()
    jobs = [box.queue(simjob(1000, 0.3), 2048) for _ in range(2)]
    assert [box.ended(job).state for job in jobs] == ["succeeded"] * 2
    assert [line["event"] for line in box.ledger()] == ["start", "end"] * 2


def test_a_sampler_that_is_killed_does_not_make_a_jobs_own_failure_a_gpu_fault(box):
    job = box.queue(["sh", "-c", f"echo ran; {GATE}; exit 3"])
    box.printed(job, "ran")
    box.fault("hang")  # so that no sampler answers before it is killed
    (box.work / "go").touch()

    def first_attempt_is_over():
        for sampler in box.processes("sampler"):
            with suppress(psutil.NoSuchProcess):
                sampler.kill()
        return box.show(job).state != "running"

    until(first_attempt_is_over, "the job to end")
    view = box.show(job)
    assert (view.state, view.reason, view.exit_code, view.earlier) == ("failed", "error", 3, ())


def test_a_sampler_that_dies_just_before_a_question_is_replaced_quietly(make_box, monkeypatch, caplog):
    box = make_box()
    for name in ("GPUQ_HOME", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, box.environment[name])

    async def read_twice():
        sampler = Sampler()
        await sampler.read(20)
        box.kill("sampler")  # this blocks the loop, which so has not heard of it
        reading = await sampler.read(20)
        await sampler.close()
        return reading

    assert len(asyncio.run(read_twice()).gpus) == 4
    gc.collect()
    assert not caplog.records


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_killing_a_child_that_has_just_died_leaves_its_exit_code_to_asyncio(caplog):
    async def kill(already_dead):
        child = await asyncio.create_subprocess_exec("sleep", "600")
        if already_dead:
            os.kill(child.pid, signal.SIGTERM)
            while alive(child.pid):
                pass  # no pause, in which asyncio would reap it
        kill_child(child)
        return await child.wait()

    assert asyncio.run(kill(False)) == -signal.SIGKILL
    assert {asyncio.run(kill(True)) for _ in range(1000)} == {-signal.SIGTERM}
    assert not caplog.records
