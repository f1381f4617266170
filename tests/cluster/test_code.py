"""Slurm scripts and snapshots of jobs that run on another host."""

import os
import time
from pathlib import Path

from gpuq.submission.snapshots import KEEP_S
from tests.box import until
from tests.cluster.site import USER
from tests.cluster.test_hosts import ONE_GPU, running

SCRIPT = """#!/bin/bash
#SBATCH --gpus=1 --array=1-2 --hold -o out/%A_%a.log
#GPUQ --host b
srun echo "$1 $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID $(id -un) $SLURM_SUBMIT_DIR"
"""


def test_a_slurm_array_runs_its_copy_there_and_so_does_a_rerun(site):
    a, b = site.run("ab", ONE_GPU)
    (site.work / "job.sh").write_text(SCRIPT)
    sweep = a.submit("job.sh", "word", user=USER)
    (site.work / "job.sh").write_text("exit 9")
    b.gpuq("release", sweep, user=USER)
    assert a.ended(sweep).counts == {"succeeded": 2} and a.show(sweep + 2).host == "b"
    assert a.show(sweep + 2).log == f"{site.work}/out/{sweep}_2.log"
    assert f"word {sweep} 2 {USER} {site.work}\n" in a.gpuq("logs", sweep + 2, user=USER).stdout
    again = int(a.gpuq("rerun", "--quiet", sweep + 2, user=USER).stdout)
    assert a.ended(again).host == "b"
    assert f"word {again} 2 {USER}" in a.gpuq("logs", user=USER).stdout  # of the latest job


def test_a_snapshot_runs_there_and_is_kept_while_that_host_is_away(site):
    a, b = site.run("ab", ONE_GPU)
    project = site.work / "project"
    project.mkdir()
    (project / "train.sh").write_text('echo old "$GPUQ_SNAPSHOT"; sleep 600')
    b.gpuq("drain")
    job = a.submit("--host", "b", "--snapshot", "sh", "train.sh", user=USER, cwd=project)
    (project / "train.sh").write_text("echo new")
    b.gpuq("resume")
    running(a, job)
    word, copy = until(lambda: a.log(job)).split()
    assert word == "old"

    os.utime(Path(copy).parent, (0, time.time() - KEEP_S - 1))
    b.kill("daemon")
    later = a.submit("--snapshot", "sh", "train.sh", user=USER, cwd=project)
    assert a.ended(later).state == "succeeded" and Path(copy, "train.sh").exists()
