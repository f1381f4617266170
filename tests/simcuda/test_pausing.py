"""Pauses of the real PyTorch. Values are computed on the CPU, since simcuda's kernels compute nothing."""

import os
import re

import pytest

from tests.box import until
from tests.caps.jobs import FRAMEWORKS_PYTHON, Job
from tests.simcuda.test_training import JOBS, TORCHRUN

pytestmark = [pytest.mark.simcuda, pytest.mark.timeout(600)]

LOOPS = ["plain", "accumulation", "two_optimizers", "inference", "compiled", "lightning", "trainer", "generate"]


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
    until(lambda: box.log(job).count("capturing") == 2, "both ranks to capture", timeout_s=200)
    box.when(job, lambda view: (view.mem_mib or 0) > 2000, "to be measured")
    assert "will pause at the end of its step" in box.gpuq("pause", job).stdout
    assert not box.show(job).paused
    (box.work / "captured").touch()
    box.when(job, lambda view: view.paused and view.mem_mib < 1500, "to hand back its cache")
    box.gpuq("release", job)
    box.printed(job, "going on after")
    (box.work / "done").touch()
    assert box.ended(job).state == "succeeded", box.log(job)
