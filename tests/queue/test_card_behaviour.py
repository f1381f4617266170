"""What real cards and drivers do that a kinder machine would not."""

import json
import shlex
import sys

import pytest

from tests.box import CAPACITY_MIB, GATE, peak_of, simjob, until
from tests.caps.jobs import STAND_IN


def notices(box):
    return " ".join(box.status().notices)


def can_reset(box, slot=0):
    return box.popen("simreset", slot).wait() == 0


def test_a_job_whose_context_outgrows_a_tiny_reservation_is_not_stopped(make_box):
    box = make_box([11264]).start()
    neighbour = box.queue(["sleep", "600"], CAPACITY_MIB - 1024)
    job = box.submit("--mem", "1G", "simjob", "--mib", "400", "--seconds", "2", env={"SIMCUDA_CONTEXT_MIB": "1300"})
    assert box.ended(job).state == "succeeded" and box.show(job).peak_mem_mib == 1800
    assert box.show(neighbour).notes == ()


def test_a_programs_measured_context_is_left_to_it_from_the_start_next_time(box):
    line = ["sh", "-c", "echo $GPUQ_JOB_CAP_MIB $CUPY_GPU_MEMORY_LIMIT; simjob --mib 100 --seconds 0.1"]
    for cap_mib in (4096 - 500, 4096 - 1300):
        job = box.submit("--mem", "4G", *line, env={"SIMCUDA_CONTEXT_MIB": "1300"})
        box.ended(job)
        assert box.log(job).split()[:2] == [str(cap_mib), str(cap_mib * 2**20)]


def test_a_peak_between_two_samples_is_logged_and_learned(box):
    brief = simjob(4000, 0.002)
    assert box.ended(box.submit("--mem", "auto", *brief)).peak_mem_mib == peak_of(4000)
    assert "peak 4.8G" in box.log(1)
    assert box.ended(box.submit("--mem", "auto", *brief)).reserved_mib == 4400


def test_a_ranks_stray_context_counts_and_a_doubling_pool_keeps_to_its_cap(box):
    ranks = " & ".join(shlex.join(simjob(2000, rank=rank, spike_mib=0)) for rank in (0, 1))
    box.when(box.queue(["sh", "-c", ranks], 4096, gpus=2), lambda view: view.mem_mib == 2450, "to be measured")
    box.when(box.queue(simjob(2600, doubling=True), 4096), lambda view: view.mem_mib == 4096, "to fill its cap")


def test_jobs_wait_while_cuda_does_not_start_and_then_run(make_box):
    box = make_box([11264] * 2).start()
    box.fault("no-cuda")
    sweep = box.submit("--array", "1-12", "--mem", "4G", *simjob(1000, 0.1, tag="{index}"))
    until(lambda: box.show(sweep).counts == {"queued": 12} and "rmmod nvidia_uvm" in notices(box), "the pause")
    assert "CUDA does not start (error 999: unknown error)" in box.show(sweep).message
    findings = json.loads(box.gpuq("doctor", "--json", code=1).stdout)["findings"]
    assert "modprobe" in next(finding["remedy"] for finding in findings if finding["check"] == "cuda")
    assert box.ended(box.queue(["true"], gpus=0)).state == "succeeded"
    assert sum(line["event"] == "start" for line in box.ledger()) <= 4
    box.fault("no-cuda", on=False)
    assert box.gpuq("wait", sweep).stdout.endswith("12/12 succeeded.\n") and not notices(box)


def test_a_job_that_had_cuda_before_it_broke_fails_for_its_own_reasons(make_box):
    box = make_box([11264]).start()
    job = box.queue(["sh", "-c", f"simjob --mib 500 --seconds 600 & {GATE}; exit 3"], 2048)
    box.on_gpu(job)
    box.fault("no-cuda")
    other = box.queue(simjob(1000), 2048)
    box.when(other, lambda view: view.earlier, "to be queued again")
    (box.work / "go").touch()
    assert (box.ended(job).reason, box.show(job).attempt) == ("error", 1)


def test_cards_keep_their_numbers_and_their_jobs_when_one_vanishes(make_box):
    box = make_box([11264] * 4).start()
    uuids = [gpu.uuid for gpu in box.status().gpus]

    def on(gpu, *argv):
        return box.submit("--gpu-ids", gpu, "--mem", "5G", *argv)

    healthy = {gpu: on(gpu, *simjob(3000)) for gpu in (1, 2)}
    step = "import os, torch; os.execvp('simjob', ['simjob', '--tag', 'later step'])"
    script = on(2, "sh", "-c", f'{GATE}; PYTHONPATH={STAND_IN} {sys.executable} -c "{step}"')
    for job in healthy.values():
        box.on_gpu(job)
    box.fault("gone-0")
    until(lambda: "gpuq calls GPUs 1,2,3, nvidia-smi calls GPUs 0,1,2" in notices(box), "the renumbering")
    box.gpuq("daemon", "restart")
    assert [(gpu.uuid, bool(gpu.unavailable)) for gpu in box.status().gpus] == [(u, u == uuids[0]) for u in uuids]
    assert box.gpuq("check", "--quiet", "--gpu-ids", "3").stdout == "2\n"
    (box.work / "go").touch()
    assert box.ended(script).state == box.ended(on(3, *simjob(1000, 0.5, tag="new"))).state == "succeeded"
    assert {line["tag"]: line["gpus"] for line in box.ledger() if line["tag"]} == {"later step": [2], "new": [3]}
    for gpu, job in healthy.items():
        assert (box.show(job).state, box.show(job).attempt, box.status().gpus[gpu].jobs) == ("running", 1, (job,))
    box.fault("gone-0", on=False)
    box.gpuq("daemon", "restart")
    assert box.ended(on(0, *simjob(1000, 0.1))).state == "succeeded" and box.ledger()[-1]["gpus"] == [0]


def test_a_driver_that_is_slow_to_open_is_waited_for(make_box):
    box = make_box([11264] * 2, host={"driver_timeout": "2s"})
    box.fault("slow-open")
    box.start()
    assert "still starting" in notices(box)
    job = box.submit("--mem", "2G", "--ram", "1G", *simjob(1000, 0.1))
    assert box.ended(job).state == "succeeded"


def test_doctor_waits_for_a_slow_driver_too(make_box):
    box = make_box([11264], host={"driver_timeout": "1s"})
    box.fault("slow-open")
    said = box.gpuq("doctor", code=None).stdout
    assert "1 GPU can be used" in said and "Persistence mode is off" in said


def test_a_drained_machine_is_released_once_it_is_idle(make_box):
    box = make_box([11264] * 2).start()
    assert not can_reset(box)
    job = box.queue(simjob(1000))
    box.on_gpu(job)
    box.gpuq("drain")
    box.gpuq("cancel", job)
    waiting = box.queue(["true"])
    until(lambda: "let go of the NVIDIA driver" in notices(box), "the release")
    until(lambda: not box.processes("sampler"), "the sampler to end")
    for _ in range(5):
        box.gpuq("status")
        assert can_reset(box) and not box.processes("sampler")
    box.gpuq("resume")
    assert box.ended(waiting).state == "succeeded"


def test_one_drained_card_can_be_reset(make_box):
    box = make_box([11264] * 2).start()
    box.gpuq("drain", 0)
    until(lambda: can_reset(box), "the reset")
    assert box.ended(box.queue(simjob(1000, 0.1))).gpus == (1,)


@pytest.mark.parametrize("fault", [None, "foreign-pids"])
def test_xorg_does_not_lock_a_card_in_exclusive_mode(make_box, fault):
    box = make_box([11264])
    for name in filter(None, ("exclusive-mode", fault)):
        box.fault(name)
    box.outsider(0, simjob(200, util=0, graphics=True))
    box.start()
    jobs = [box.queue(simjob(1000, 0.2), mib) for mib in (2048, None)]
    assert [box.ended(job).state for job in jobs] == ["succeeded"] * 2
    box.outsider(0, simjob(500, util=0))
    until(lambda: box.status().gpus[0].room_mib == 0, "a computing outsider to lock it")


@pytest.mark.parametrize("fault", [None, "no-process-util"])
def test_an_ended_jobs_utilisation_is_not_pinned_on_an_idle_outsider(make_box, fault):
    box = make_box([11264])
    if fault:
        box.fault(fault)
    box.outsider(0, simjob(500, util=0))
    box.start()
    jobs = [box.queue(simjob(1000, 0.8, util=100)) for _ in range(3)]
    for job in jobs:
        box.ended(job)
    # Only an outsider that was seen at work is charged for so little memory, or holds up a whole-GPU job.
    assert json.loads(box.gpuq("report", "--json").stdout)["total"]["outside_gpu_hours"] == 0


def test_ram_that_forked_readers_share_is_counted_once(box):
    readers = (
        "import os, time; data = b'x' * 200 * 2**20\n"
        "for _ in range(12):\n    if not os.fork(): time.sleep(600)\n"
        "print('forked'); own = b'y' * 100 * 2**20; time.sleep(600)"
    )
    job = box.queue([sys.executable, "-c", readers])
    box.printed(job, "forked")
    box.when(job, lambda view: (view.peak_ram_mib or 0) >= 300, "to be measured")
    box.gpuq("cancel", job)
    assert box.ended(job).peak_ram_mib < 450
