"""Pauses of the real PyTorch. Values are computed on the CPU, since simcuda's kernels compute nothing."""

import os
import re

import pytest

from tests.box import simjob, until
from tests.caps.jobs import FRAMEWORKS_PYTHON, Job
from tests.simcuda.test_training import JOBS, TORCHRUN

pytestmark = pytest.mark.simcuda

LOOPS = ["plain", "accumulation", "two_optimizers", "inference", "compiled", "lightning", "trainer", "generate"]
RESNET = """
import time, torch, torchvision
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
while True:
    began = time.time()
    optimizer.zero_grad()
    model(torch.empty(96, 3, 224, 224, device="cuda")).sum().backward()
    time.sleep(0.5)
    print("step", time.time() - began)
    optimizer.step()
"""


@pytest.fixture
def job(tmp_path):
    if "SIMCUDA" not in os.environ:
        pytest.skip("scripts/test-simcuda runs these")
    return Job(tmp_path, FRAMEWORKS_PYTHON, {"OMP_NUM_THREADS": "1"}, gpus=[], reserved_mib=None)


def compare(job, *argv):
    """Checks that a paused run ends as one with no hook does. Returns the number of pauses in each loop."""
    hooked = job.environment | {"GPUQ_JOB_PAUSE": str(job.folder / "order"), "PAUSE_ME": "1"}
    outputs = []
    for environment in job.submitted | {"CUDA_VISIBLE_DEVICES": ""}, hooked:
        job.environment = environment
        outputs.append(job.execute(FRAMEWORKS_PYTHON, *map(str, argv)).stdout)
    bare, paused = (sorted(re.findall(r"(?m)^(result \S+ \w+|graph breaks \d+)", output)) for output in outputs)
    assert bare == paused
    return {kind: int(pauses) for kind, pauses in re.findall(r"(?m)^result (\w+)-0 \w+ (\d+)", outputs[1])}


def test_every_kind_of_loop_ends_with_the_same_weights(job):
    pauses = compare(job, JOBS / "pausing.py", "cpu", *LOOPS)
    assert list(pauses) == LOOPS and min(pauses.values()) >= 2


def test_ranks_stay_paused_for_longer_than_their_collective_timeout(job):
    assert compare(job, "-m", "torch.distributed.run", *TORCHRUN[1:], JOBS / "pausing.py", "cpu", "ddp")["ddp"] >= 3


def test_ranks_on_two_gpus_pause_together_and_never_inside_a_graph_capture(cuda_box):
    box = cuda_box([11264, 11264])
    job = box.submit("--gpus", 2, *TORCHRUN, JOBS / "pausing_ranks.py")
    until(lambda: box.log(job).count("capturing") == 2, "both ranks to capture")
    box.when(job, lambda view: (view.mem_mib or 0) > 2000, "to be measured")
    assert "will pause at the end of its step" in box.gpuq("pause", job).stdout
    assert not box.show(job).paused
    (box.work / "captured").touch()
    box.when(job, lambda view: view.paused and view.mem_mib < 1500, "to hand back its cache")
    box.gpuq("release", job)
    box.printed(job, "going on after")
    (box.work / "done").touch()
    assert box.ended(job).state == "succeeded", box.log(job)


def test_a_short_job_starts_within_a_step(cuda_box):
    """With -s it prints the figures of docs/benchmarks.md."""
    box = cuda_box([11264])
    long = box.submit("python", "-c", RESNET)
    until(lambda: box.log(long).count("step") > 2, "the first steps")
    for turn in range(1, 4):
        working = box.when(long, lambda view: (view.mem_mib or 0) > 8000, "to work")
        short = box.submit("--mem", "9G", "--time", "10m", *simjob(9000))
        box.when(short, lambda view: view.started_at or "to pause first" in view.message, "to ask for a pause")
        made = box.log(long).count("step")
        view = box.on_gpu(short)
        paused = box.when(long, lambda view: view.paused and view.mem_mib < 2000, "to pause")
        steps_s = re.findall(r"step (\S+)", box.log(long))
        assert len(steps_s) <= made + 1
        waited_s, step_s = view.started_at - view.submitted_at, float(steps_s[-1])
        print(f"{working.mem_mib} MiB to {paused.mem_mib}; waited {waited_s:.2f} s; a step takes {step_s:.2f} s")
        box.gpuq("cancel", short)
        until(lambda turn=turn: box.log(long).count("going on") == turn, "it to go on")
