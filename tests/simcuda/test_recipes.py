"""The recipes for Lightning and the Trainer, and Lightning's ranks under srun."""

import re
import shutil
from pathlib import Path

import pytest

from tests.box import GPUQ, until
from tests.clients.recipes import reach_time_limit, recipe
from tests.slurm.commands import sbatch, shell, with_slurm

pytestmark = pytest.mark.simcuda

JOBS = Path(__file__).parent / "jobs"
IMPORT_S = 250  # on a busy machine
TRAINER_STEPS = 150


@pytest.fixture
def box(cuda_box):
    box = with_slurm(cuda_box())
    (box.simgpu / "bin/gpuq").symlink_to(GPUQ)
    shutil.copy(JOBS / "resumable_lightning.py", box.work / "train.py")
    shutil.copy(JOBS / "resumable_model.py", box.work / "model.py")
    return box


def await_line(box, text):
    until(lambda: text in box.log(1) or box.show(1).ended_at, text, IMPORT_S)
    assert text in box.log(1), box.log(1)


def finished_log(box, attempts):
    (box.work / "enough").touch()
    job = until(lambda: (view := box.show(1)).ended_at and view, "the job to end", IMPORT_S)
    assert (job.state, job.attempt) == ("succeeded", attempts), box.log(1)
    return box.log(1)


def test_lightning_saves_requeues_and_resumes_at_its_step(box):
    shell(box, *recipe(box, "Lightning across time limits"))
    await_line(box, "under way")
    box.gpuq("pause", 1)
    box.when(1, lambda view: view.paused, "to pause")
    assert shell(box, "sacct -nP -o State -j 1").stdout == "RUNNING\n"  # submitit would take SUSPENDED for an end
    box.gpuq("release", 1)
    reach_time_limit(box, 1, warning_s=90)
    log = finished_log(box, attempts=2)
    (saved,) = re.findall(r"saved at step (\d+)", log)
    assert int(saved) >= 3 and re.findall(r"starts at step (\d+)", log) == ["0", saved]
    assert "Requeued SLURM job: 1" in log


def test_lightning_takes_its_ranks_from_srun(box):
    sbatch(box, "--ntasks-per-node=2 --gres=gpu:2", "MASTER_ADDR=127.0.0.1 srun -K python train.py")
    ranks = re.findall(r"rank . of . on cuda:.", finished_log(box, attempts=1))
    assert sorted(ranks) == ["rank 0 of 2 on cuda:0", "rank 1 of 2 on cuda:1"]


def test_the_trainer_continues_after_its_time_limit(box):
    shell(box, *recipe(box, "Hugging Face's Trainer across time limits"))
    await_line(box, "a step of attempt 1")
    reach_time_limit(box, 1, warning_s=120)
    assert not (box.work / "final").exists()
    steps = re.findall(r"a step of attempt (.)", finished_log(box, attempts=2))
    # The Trainer can save just before the optimizer's step, and then does that one again.
    assert steps.count("2") < TRAINER_STEPS <= len(steps) <= TRAINER_STEPS + 1
    assert (box.work / "final/model.safetensors").exists()
