"""Jobs that start together get their own default folders from the real Hydra, Lightning and PyTorch."""

import re
from pathlib import Path

import pytest

from tests.box import until

pytestmark = pytest.mark.simcuda

JOBS = Path(__file__).parent / "jobs"
HYDRA = ["python", JOBS / "with_hydra.py"]
CLOCK = r"[\d-]{10}/[\d-]{8}"


@pytest.fixture
def box(cuda_box):
    return cuda_box()


def succeed(box, *arguments):
    """Importing a framework on a busy machine can take longer than the box's own deadline."""
    submitted = box.submit(*arguments)
    view = until(lambda: (view := box.show(submitted)).ended_at and view, "the jobs to end")
    assert view.state == "succeeded", [box.log(job.id) for job in box.status().jobs]
    return submitted


def results(box):
    """What Hydra's jobs wrote, by folder, with the date and time left out."""
    found = box.work.rglob("result")
    return {re.sub(CLOCK, "NOW", str(path.parent.relative_to(box.work))): path.read_text() for path in found}


def files(folder, pattern):
    return sorted(path.name for path in folder.glob(pattern))


def test_each_job_of_a_hydra_sweep_keeps_its_result(box):
    sweep = succeed(box, "--sweep", "seed=1..4", *HYDRA, "+seed={seed}")
    assert results(box) == {f"outputs/NOW-job{sweep + seed}": str(seed) for seed in (1, 2, 3, 4)}


def test_hydras_multirun_with_no_gpu(box):
    sweep = succeed(box, "--gpus", 0, "--sweep", "seed=1..2", *HYDRA, "--multirun", "+seed={seed}0,{seed}1")
    expected = {f"multirun/NOW-job{sweep + seed}/{run}": f"{seed}{run}" for seed in (1, 2) for run in (0, 1)}
    assert results(box) == expected


def test_under_run_hydras_default_is_changed_and_a_chosen_folder_is_not(box):
    (box.work / "mine.yaml").write_text("seed: 3\nhydra: {run: {dir: 'outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}'}}")
    box.gpuq("run", *HYDRA, "+seed=1")
    box.gpuq("run", *HYDRA, "+seed=2", "hydra.run.dir=chosen")
    box.gpuq("run", *HYDRA, "--config-dir", box.work, "--config-name", "mine")
    assert results(box) == {"outputs/NOW-job1": "1", "chosen": "2", "outputs/NOW": "3"}


@pytest.mark.parametrize("packages", ["lightning.pytorch+lightning.fabric", "pytorch_lightning+lightning_fabric"])
def test_each_job_gets_its_own_folder_from_every_logger(box, packages):
    sweep = succeed(box, "--mem", "1G", "--sweep", "seed=1..2", "python", JOBS / "with_loggers.py", packages, "{seed}")
    for root in (f"{part}-{kind}" for part in packages.split("+") for kind in ("CSVLogger", "TensorBoardLogger")):
        default, chosen = (box.work / name / "lightning_logs" for name in (root, f"chosen-{root}"))
        assert files(default, "*") == ["version_0", "version_1"]
        assert sorted(files(folder, "seed-*") for folder in default.iterdir()) == [["seed-1"], ["seed-2"]]
        assert files(chosen, "*") == ["version_7"] and files(chosen, "*/seed-*") == ["seed-1", "seed-2"]
    assert files(box.work / "chosen-runs", "seed-*") == ["seed-1", "seed-2"]
    for seed in 1, 2:
        assert files(box.work / "runs", f"*-job{sweep + seed}/seed-*") == [f"seed-{seed}"] * 2
        assert files(box.work / "runs", f"*-mine-job{sweep + seed}/seed-*") == [f"seed-{seed}"]


def test_the_ranks_of_each_job_share_one_version(box):
    succeed(box, "--gpus", 0, "--sweep", "name=a,b", "python", JOBS / "with_ranks.py", "{name}")
    versions = list((box.work / "lightning_logs").iterdir())
    assert sorted(files(folder, "*-rank-*") for folder in versions) == [
        ["a-rank-0", "a-rank-1"],
        ["b-rank-0", "b-rank-1"],
    ]
    assert [len(files(folder, "checkpoints/*")) for folder in versions] == [1, 1]
