"""The main scenarios, with PyTorch on a real card."""

import importlib.util
import sys

import pytest

from gpuq.machine.nvml import Driver
from tests.box import ROOT, until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not importlib.util.find_spec("torch") or not Driver().read().gpus, reason="no GPU or no PyTorch"
    ),
]

HOLD = """
import os, sys, time, torch
held = torch.ones(int(sys.argv[1]) * 2**20, dtype=torch.uint8, device="cuda")
work = torch.ones(2048, 2048, device="cuda")
print("holding", flush=True)
while not os.path.exists("go"):
    (work @ work).sum().item()
"""


def hold(mib):
    return [sys.executable, "-c", HOLD, str(mib)]


@pytest.fixture
def real(make_box):
    return make_box("real").start()


def on_first(box, mem_mib, argv):
    return box.submit("--gpu-ids", "0", "--mem", f"{mem_mib}M", *argv)


def test_a_job_is_measured_and_gets_its_receipt(real):
    job = on_first(real, 4096, hold(2000))
    real.printed(job, "holding")
    real.when(job, lambda view: (view.mem_mib or 0) > 2000 and view.util, "to be measured")
    assert not real.status().gpus[0].outsiders
    (real.work / "go").touch()
    view = real.ended(job)
    assert view.state == "succeeded" and view.framework == "PyTorch"
    assert 2000 <= view.framework_peak_mib < view.peak_mem_mib <= 4096


def test_jobs_share_a_card_and_the_one_that_does_not_fit_waits(real):
    part_mib = real.status().gpus[0].room_mib * 2 // 5
    first, second, third = (on_first(real, part_mib, hold(part_mib - 1500)) for _ in range(3))
    for job in (first, second):
        real.printed(job, "holding")
    assert real.show(third).state == "queued"
    real.gpuq("cancel", first)
    real.printed(third, "holding")
    (real.work / "go").touch()
    real.gpuq("wait", second, third)
    assert real.show(third).attempt == 1


def test_a_job_past_its_cap_fails_alone_with_the_figure_to_try(real):
    view = real.ended(on_first(real, 2048, hold(3000)))
    assert view.reason == "out-of-memory" and "--mem 3G" in view.message


def test_an_outsider_is_counted_and_a_job_waits_for_it(real):
    room_mib = real.status().gpus[0].room_mib
    outsider = real.popen(*hold(4000), env={"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    outsider.stdout.readline()
    until(lambda: real.status().gpus[0].outside_mib > 4000, "the outsider to be counted")
    job = on_first(real, room_mib - 2000, ["true"])
    real.gpuq("check", "--gpu-ids", "0", "--mem", f"{room_mib - 2000}M", code=1)
    assert real.show(job).state == "queued"
    (real.work / "go").touch()
    assert real.ended(job).state == "succeeded"


def test_a_job_runs_on_through_the_death_of_the_daemon(real):
    job = on_first(real, 3072, hold(1000))
    real.printed(job, "holding")
    real.kill("daemon")
    real.start()
    assert real.status().gpus[0].reserved_mib == 3072
    (real.work / "go").touch()
    assert real.ended(job).exit_code == 0


def test_auto_learns_the_examples_size(real):
    example = ["--mem", "auto", sys.executable, ROOT / "examples/train_pytorch.py"]
    first = real.ended(real.submit(*example))
    second = real.ended(real.submit(*example))
    assert (first.state, first.reserved_mib, second.state, second.attempt) == ("succeeded", None, "succeeded", 1)
    assert second.reserved_mib < 4096
