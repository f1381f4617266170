"""The main scenarios, with PyTorch on a card."""

import json
import os
import re

import pytest

from tests.box import ROOT, until
from tests.caps.jobs import FRAMEWORKS_PYTHON

pytestmark = pytest.mark.gpu

HOLD = """
import os, sys, time, torch
held = torch.ones(int(sys.argv[1]) * 2**20, dtype=torch.uint8, device="cuda")
work = torch.ones(2048, 2048, device="cuda")
print("holding", flush=True)
while not os.path.exists("go"):
    (work @ work).sum().item()
"""

# Its weight counts its steps.
TRAIN = """
import os, torch
weight = torch.zeros(1, device="cuda", requires_grad=True)
optimizer, steps = torch.optim.SGD([weight], lr=1), 0
while not os.path.exists("go"):
    optimizer.zero_grad()
    (weight * torch.ones(2**28, device="cuda"))[0].backward()
    optimizer.step()
    steps += 1
    print("step", steps, weight.item(), flush=True)
"""


def hold(mib):
    return [FRAMEWORKS_PYTHON, "-c", HOLD, str(mib)]


def submit(box, mem, argv):
    return box.submit("--gpu-ids", box.gpu.index, "--mem", mem, *argv)


def card(box):
    return box.status().gpus[box.gpu.index]


def test_a_job_is_measured_and_gets_its_receipt(machine):
    job = submit(machine, "4G", hold(2000))
    machine.printed(job, "holding")
    machine.when(job, lambda view: (view.mem_mib or 0) > 2000 and view.util, "to be measured")
    desktop = {outsider.pid for outsider in machine.gpu.outsiders}
    assert {outsider.pid for outsider in card(machine).outsiders} <= desktop
    (machine.work / "go").touch()
    view = machine.ended(job)
    assert view.state == "succeeded" and view.framework == "PyTorch"
    assert 2000 <= view.framework_peak_mib < view.peak_mem_mib <= 4096


def test_jobs_share_a_card_and_the_one_that_does_not_fit_waits(machine):
    part_mib = card(machine).room_mib * 2 // 5
    first, second, third = (submit(machine, f"{part_mib}M", hold(part_mib - 2000)) for _ in range(3))
    for job in (first, second):
        machine.printed(job, "holding")
    assert machine.show(third).state == "queued"
    machine.gpuq("cancel", first)
    machine.printed(third, "holding")
    (machine.work / "go").touch()
    machine.gpuq("wait", second, third)
    assert machine.show(third).attempt == 1


def test_a_job_past_its_cap_fails_alone_with_the_figure_to_try(machine):
    view = machine.ended(submit(machine, "2G", hold(3000)))
    assert view.reason == "out-of-memory"
    # The figure depends on the size of this card's context.
    (mem,) = re.findall(r"--mem (\d+G)", view.message)
    (machine.work / "go").touch()
    assert machine.ended(submit(machine, mem, hold(3000))).state == "succeeded"


def test_an_outsider_is_counted_and_a_job_waits_for_it(machine):
    room_mib = card(machine).room_mib
    outsider = machine.popen(*hold(4000), env={"CUDA_VISIBLE_DEVICES": machine.gpu.uuid})
    outsider.stdout.readline()
    until(lambda: card(machine).outside_mib > 4000, "the outsider to be counted")
    job = submit(machine, f"{room_mib - 2000}M", ["true"])
    machine.gpuq("check", "--gpu-ids", machine.gpu.index, "--mem", f"{room_mib - 2000}M", code=1)
    assert machine.show(job).state == "queued"
    (machine.work / "go").touch()
    assert machine.ended(job).state == "succeeded"


def test_a_job_runs_on_through_the_death_of_the_daemon(machine):
    job = submit(machine, "3G", hold(1000))
    machine.printed(job, "holding")
    machine.kill("daemon")
    machine.start()
    assert card(machine).reserved_mib == 3072
    (machine.work / "go").touch()
    assert machine.ended(job).exit_code == 0


def test_a_paused_job_hands_back_its_cache_and_goes_on_where_it_was(machine):
    job = submit(machine, "6G", [FRAMEWORKS_PYTHON, "-c", TRAIN])
    machine.printed(job, "step 3 ")
    working = machine.when(job, lambda view: (view.mem_mib or 0) > 2048, "to be measured")
    machine.gpuq("pause", job)
    machine.when(job, lambda view: view.paused and view.mem_mib <= working.mem_mib - 2048, "to hand back its cache")
    made = machine.log(job).count("step ")
    machine.gpuq("release", job)
    machine.printed(job, f"step {made + 3} ")
    (machine.work / "go").touch()
    assert machine.ended(job).state == "succeeded"
    steps, weight = re.findall(r"step (\d+) (\S+)", machine.log(job))[-1]
    assert float(weight) == -int(steps) or "REAL_GPU" not in os.environ  # simcuda computes nothing


def test_auto_learns_the_examples_size(machine):
    example = [FRAMEWORKS_PYTHON, ROOT / "examples/train_pytorch.py"]
    first = machine.ended(submit(machine, "auto", example))
    second = machine.ended(submit(machine, "auto", example))
    assert (first.state, first.reserved_mib, second.state, second.attempt) == ("succeeded", None, "succeeded", 1)
    assert second.reserved_mib < 4096


def test_doctor_finds_cuda_and_the_caps_sound(machine):
    checkup = json.loads(machine.gpuq("doctor", "--python", FRAMEWORKS_PYTHON, "--json", code=None).stdout)
    print(checkup["bug_report"])
    assert f"ok cuda: CUDA starts on GPU {machine.gpu.index}" in checkup["bug_report"]
    assert "ok cap: PyTorch" in checkup["bug_report"] and "ok peak: PyTorch" in checkup["bug_report"]
    assert not re.search(r"(?m)^problem (cuda|cap|peak)", checkup["bug_report"])
    assert "ok pause: A pause took" in checkup["bug_report"]
