"""Real models and frameworks, from `gpuq submit` to the logged peak."""

import json
import re
from pathlib import Path

import pytest

from tests.box import ROOT, simjob, until

pytestmark = pytest.mark.simcuda

JOBS = Path(__file__).parent / "jobs"
TRAIN = ROOT / "simcuda/train.py"
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
LARGEST_CONTEXT_MIB = 1024
# Slow enough for the daemon to sample a job of three steps at its largest.
PACE = {"SIMCUDA_KERNEL_US": "2000"}


@pytest.fixture
def box(cuda_box):
    """GPU 2 has the most room, and then GPU 1."""
    box = cuda_box()
    for gpu, mib in {0: 1200, 1: 100, 3: 600}.items():
        box.outsider(gpu, simjob(mib, util=0, spike_mib=0))
    until(lambda: sum(bool(gpu.outside_mib) for gpu in box.status().gpus) == 3, "the outsiders to be counted")
    return box


def finished(box, job):
    """Importing a framework on a busy machine can take longer than the box's own deadline."""
    return until(lambda: (view := box.show(job)).ended_at and view, f"job {job} to end")


def train(box, gib, *argv, gpus=1, pace=PACE):
    """Checks that the job succeeded with each process capped. Returns it, and its processes' reports by rank."""
    job = box.submit("--mem", f"{gib}G", "--gpus", gpus, *argv, env=pace | {"TOO_MUCH_MIB": str(gib * 1024 + 2)})
    view, log = finished(box, job), box.log(job)
    assert (view.state, view.attempt, view.framework) == ("succeeded", 1, "PyTorch"), log
    reports = sorted(map(json.loads, re.findall(r"(?m)^report (.*)", log)), key=lambda report: report["rank"])
    assert reports, log
    for report in reports:
        assert gib * 1024 - LARGEST_CONTEXT_MIB <= report["cap_mib"] < gib * 1024
        assert "allowed" in report["refusal"]
        start, end = (line for line in box.ledger() if line["pid"] == report["pid"])
        assert (start["event"], end["event"]) == ("start", "end")
        report |= {"gpus": end["gpus"], "context_mib": start["mib"], "held_mib": end["mib"]}
    return view, reports


def check_peak(view, *reports):
    """The reports are those of the processes on one card."""
    tensors_mib, held_mib = (sum(report[name] for report in reports) for name in ("tensors_mib", "held_mib"))
    assert view.framework_peak_mib == pytest.approx(tensors_mib, abs=2)
    assert tensors_mib < view.peak_mem_mib <= view.reserved_mib
    assert view.peak_mem_mib == pytest.approx(held_mib, rel=0.1)


def test_plain_pytorch(box):
    view, (report,) = train(box, 8, "python", JOBS / "with_pytorch.py", TRAIN, "resnet50", 64, 5, pace={})
    assert list(view.gpus) == report["gpus"] == [2]
    assert report["tensors_mib"] > 5000
    check_peak(view, report)


def test_a_model_that_fits_the_card_but_not_its_reservation_runs_out_of_memory(box):
    job = box.submit("--mem", "4G", "python", TRAIN, "resnet50", 64)
    assert finished(box, job).reason == "out-of-memory"
    assert "torch.OutOfMemoryError" in box.log(job)
    assert 3000 < box.ledger()[-1]["mib"] <= 4096


def test_the_example(box):
    example = ROOT / "examples/train_pytorch.py"
    view, (report,) = train(box, 2, "python", JOBS / "with_pytorch.py", example, "--epochs", 1)
    assert "training on cuda" in box.log(view.id) and report["gpus"] == [2]
    check_peak(view, report)


@pytest.mark.parametrize("script", ["with_lightning.py", "with_trainer.py"])
def test_a_framework_on_top_of_pytorch(box, script):
    view, (report,) = train(box, 4, "python", JOBS / script)
    assert list(view.gpus) == report["gpus"] == [2]
    assert report["tensors_mib"] > 1000
    check_peak(view, report)


def test_two_ranks_on_two_gpus(box):
    view, reports = train(box, 4, *TORCHRUN, JOBS / "with_ddp.py", gpus=2)
    first, second = reports
    assert first["gpus"] + second["gpus"][-1:] == list(view.gpus) and len(set(view.gpus)) == 2
    # If one of gloo's threads is the last to hold an event, PyTorch leaves a context on the job's first GPU.
    stray = {"tensors_mib": 0, "held_mib": second["context_mib"] * (len(second["gpus"]) - 1)}
    check_peak(view, first, stray)


def test_two_ranks_on_one_gpu(box):
    view, reports = train(box, 4, *TORCHRUN, JOBS / "with_ddp.py")
    assert [report["gpus"] for report in reports] == [[2], [2]]
    check_peak(view, *reports)
