"""`--mem auto` under PyTorch's real allocator: what is learned, how a job grows, and how running out is seen."""

import pytest

from tests.box import CAPACITY_MIB, simjob, until

from .test_training import TRAIN, finished

pytestmark = pytest.mark.simcuda

PRELUDE = """
import os, sys, time, torch
def take(mib):
    return torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
def wait_for(name):
    print("waits for", name)
    while not os.path.exists(name):
        time.sleep(0.02)
def wait_for_cap(mib):
    while torch.cuda.get_per_process_memory_fraction() * 11172 < mib:
        time.sleep(0.02)
"""


def script(box, text):
    """Its command names no file, so that gpuq cannot see the text change."""
    (box.work / "step.py").write_text(PRELUDE + text)
    return "python", "-c", "import step"


def learned_mib(box, *command):
    """The size that the next automatic run gets."""
    job = box.submit("--mem", "auto", *command)
    size = box.when(job, lambda view: view.started_at, "to start").reserved_mib
    box.gpuq("cancel", job)
    box.ended(job)
    return size


def printed(box, job, text):
    until(lambda: text in box.log(job) or box.show(job).ended_at, f"job {job} to print {text!r}")


@pytest.mark.parametrize(
    ("model", "batch", "most_mib"),
    [("resnet18", 128, CAPACITY_MIB // 3), ("resnet18", 32, 1450), ("resnet50", 64, 6800), ("gpt2", 12, 6900)],
)
def test_a_model_runs_under_a_cap_of_the_size_that_was_learned(cuda_box, model, batch, most_mib):
    box, command = cuda_box([11264]), ("python", TRAIN, model, batch)
    assert finished(box, box.submit("--mem", "auto", *command)).state == "succeeded"
    mib = learned_mib(box, *command)
    assert mib <= most_mib
    assert finished(box, job := box.submit("--mem", f"{mib}M", *command)).state == "succeeded", box.log(job)
    assert learned_mib(box, *command) <= mib


def test_a_running_job_gives_its_cache_to_a_new_neighbour_and_trains_on(cuda_box):
    box = cuda_box([11264])
    train = "import runpy; sys.argv[1:] = ['resnet18', '128', '{}', '0.1']; "
    train += f"runpy.run_path('{TRAIN}', run_name='__main__')"
    finished(box, box.submit("--mem", "auto", *script(box, train.format(3))))
    job = box.submit("--mem", "auto", *script(box, train.format(10**6)))
    rest_mib = CAPACITY_MIB - box.show(job).reserved_mib
    until(lambda: (box.show(job).mem_mib or 0) > 4300, "its cache to pass its reservation")
    # While it is stopped it cannot give its cache back, so the neighbour has to wait.
    (process,) = box.worker_of(job).children()
    process.suspend()
    waiting = box.queue(simjob(rest_mib, 4), rest_mib)
    box.when(waiting, lambda view: "needs" in (view.message or ""), "to find too little room")
    process.resume()
    neighbour = box.ended(waiting)
    assert (neighbour.state, neighbour.attempt) == ("succeeded", 1)
    assert (box.show(job).state, box.show(job).attempt) == ("running", 1), box.log(job)


def test_a_job_grows_at_its_start_and_later_but_not_into_promised_room(cuda_box):
    box = cuda_box([11264])
    finished(box, box.submit("--mem", "auto", *script(box, "take(1000)")))
    neighbour = box.queue(["sleep", "600"], 7168)
    steps = "take(3000); wait_for('gone'); wait_for_cap(7100); take(7000); wait_for('back'); take(10000)"
    job = box.submit("--mem", "auto", *script(box, steps))
    printed(box, job, "waits for gone")
    box.gpuq("cancel", neighbour)
    box.ended(neighbour)
    (box.work / "gone").touch()
    printed(box, job, "waits for back")
    box.on_gpu(box.queue(simjob(500), 2048))
    (box.work / "back").touch()
    view = box.when(job, lambda view: view.earlier, "to be queued again")
    assert "allowed" in box.log(job) and "it needs at least 10.2G" in view.earlier[0], box.log(job)


def test_cudnns_trials_are_not_learned_and_the_scripts_own_peak_stays(cuda_box):
    box = cuda_box([11264])
    # simcuda's cuDNN needs no workspace, so a tensor stands in for one. The cache is then emptied by PyTorch itself.
    command = script(
        box,
        """
torch.backends.cudnn.benchmark = True
layer, image = torch.nn.Conv2d(3, 3, 3).cuda(), torch.empty(1, 3, 9, 9, device="cuda")
take(8000); time.sleep(0.2); layer(image)
for step in range(20):
    take(1000); time.sleep(0.1)
take(2000); torch.cuda.empty_cache()
assert torch.cuda.max_memory_allocated() >> 20 == torch.accelerator.max_memory_allocated() >> 20 == 8000
torch.cuda.reset_peak_memory_stats()
assert torch.cuda.max_memory_allocated() >> 20 == 0
""",
    )
    view = finished(box, box.submit("--mem", "auto", *command))
    assert view.state == "succeeded" and view.peak_mem_mib > 8000, box.log(view.id)
    assert 2450 * 1.1 <= learned_mib(box, *command) < 2800


def test_a_caught_error_counts_unless_the_script_got_over_it(cuda_box):
    box = cuda_box([11264])
    caught = "try:\n    take(3000)\nexcept torch.OutOfMemoryError:\n    {}\n"
    said = box.gpuq("run", "--mem", "2G", *script(box, caught.format("sys.exit(1)")), code=1).stderr
    assert "ran out of GPU memory at 2G: ask for --mem 4G" in said
    assert "exited with 0, but" in box.gpuq("run", "--mem", "2G", *script(box, caught.format("os._exit(0)"))).stderr
    assert not box.gpuq("run", "--mem", "2G", *script(box, caught.format("take(1000)"))).stderr
