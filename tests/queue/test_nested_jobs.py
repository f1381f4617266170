"""Jobs that submit jobs."""

import sys

from tests.box import GPUQ

FROM_PYTHON = "import gpuq; gpuq.submit(['env'], gpus=0, env={'GPUQ_SWEEP_OWN': 1})"


def test_a_child_inherits_nothing_that_gpuq_set_for_its_parent(box):
    children = f'{GPUQ} submit --gpus 0 env\n{sys.executable} -c "{FROM_PYTHON}"'
    (box.work / "parent.sh").write_text(f"#!/bin/sh\n#SBATCH --gpus=1 --array=7\n#GPUQ --mem 2G\n{children}\n")
    parent = box.submit("--wait", "parent.sh") + 1

    def names(job):
        return {line.partition("=")[0] for line in box.log(box.ended(job).id).splitlines() if "=" in line}

    # The shell sets the first three. The others are gpuq's own for every job.
    expected = names(box.submit("--gpus", "0", "env")) | {"PWD", "SHLVL", "_"}
    assert names(parent + 1) - expected == set()
    assert names(parent + 2) - expected == {"GPUQ_SWEEP_OWN"}


def test_a_job_that_could_wait_for_its_own_gpu_is_warned(box):
    def log_of(gpus, options):
        return box.log(box.ended(box.submit("--gpus", gpus, "sh", "-c", f"{GPUQ} submit {options} true")).id)

    assert "can deadlock the queue" in log_of(1, "--wait")
    assert "can deadlock the queue" in log_of(1, "")
    for gpus, options in ((0, "--wait"), (1, "--gpus 0 --wait"), (1, "--after $GPUQ_JOB_ID")):
        assert "deadlock" not in log_of(gpus, options)
    assert "leave out --wait" in log_of(0, "--wait --after $GPUQ_JOB_ID")


def test_run_inside_a_job_inherits_neither_its_sweep_nor_its_snapshot(box):
    (box.work / "a.py").touch()
    options = "--wait", "--gpus", "0", "--snapshot", "--array", "7"
    sweep = box.submit(*options, GPUQ, "run", "--gpus", "0", "env", env={"PYTHONPATH": str(box.work)})
    log = box.log(sweep + 1)
    assert "PYTHONPATH=" in log and "GPUQ_SWEEP_INDEX=" not in log and "/snapshots/" not in log
