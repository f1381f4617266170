"""The cap and the peak under PyTorch's real allocator, where contexts are not the size that gpuq assumed."""

import json
import re

import pytest

from gpuq.models.views import Samples
from gpuq.protocol import ReadSamples
from tests.box import CAPACITY_MIB, ROOT, simjob, until

from .test_training import TORCHRUN, finished

pytestmark = pytest.mark.simcuda

TRAIN = ROOT / "simcuda/train.py"
LARGE_CONTEXT = {"SIMCUDA_CONTEXT_MIB": "1300"}
# Its cache fills whatever cap it has, while its tensors need 1,200 MiB. It goes on until the test has seen enough.
CACHE_HUNGRY = """
import itertools, os, sys, time, torch
if "stray" in sys.argv and os.environ["LOCAL_RANK"] == "1":
    torch.cuda.mem_get_info(0)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if "stray" in sys.argv else 0)
for step in itertools.count():
    if os.path.exists("go"):
        break
    for mib in range(400, 1201, 100):
        torch.empty(mib * 2**20, dtype=torch.uint8, device="cuda")
    if step == 0:
        print("filled", flush=True)
    time.sleep(0.02)
"""


def with_neighbours(cuda_box, gib, cards=1):
    """Another job has reserved all but `gib` of each card."""
    box = cuda_box([11264] * cards)
    box.queue(["sleep", "600"], CAPACITY_MIB - gib * 1024, gpus=cards)
    return box


def test_a_large_context_is_taken_off_the_cap(cuda_box):
    box = with_neighbours(cuda_box, 5)
    job = box.submit("--mem", "5G", "python", TRAIN, "resnet18", 170, 6, 0.5, env=LARGE_CONTEXT)
    assert finished(box, job).state == "succeeded", box.log(job)
    assert int(re.search(r"MiB, pool (\d+)", box.log(job))[1]) <= 5 * 1024 - 1300


def test_a_small_context_leaves_more_for_tensors(cuda_box):
    box = cuda_box([11264])
    script = """if True:
        import time, torch
        first = torch.ones(1, device="cuda")
        while torch.cuda.get_per_process_memory_fraction() * 11172 < 1800:
            time.sleep(0.01)
        torch.empty(1800 * 2**20, dtype=torch.uint8, device="cuda")
    """
    job = box.submit("--mem", "2G", "python", "-c", script, env={"SIMCUDA_CONTEXT_MIB": "200"})
    assert (finished(box, job).state, box.show(job).peak_mem_mib) == ("succeeded", 2002)


@pytest.mark.parametrize(("cards", "words"), [(1, []), (2, ["stray"])], ids=["one card", "a stray context"])
def test_two_ranks_settle_within_the_reservation(cuda_box, cards, words):
    box = with_neighbours(cuda_box, 6, cards)
    (box.work / "hungry.py").write_text(CACHE_HUNGRY)
    job = box.submit("--mem", "6G", "--gpus", cards, *TORCHRUN, "hungry.py", *words, env=LARGE_CONTEXT)
    until(lambda: box.log(job).count("filled") == 2 or box.show(job).ended_at, "both caches to fill")

    def has_settled():
        samples = box.ask(ReadSamples(id=job), Samples).rows
        last = [sample.job_mib for sample in samples if sample.at > samples[-1].at - 5]
        return box.show(job).ended_at or (min(last) >= 1300 and max(last) <= 6 * 1024)

    until(has_settled, "the job to keep within its reservation for five seconds")
    (box.work / "go").touch()
    assert finished(box, job).state == "succeeded", box.log(job)


def test_a_script_that_replaces_pythonpath_is_capped(cuda_box):
    box = cuda_box([11264])
    job = box.submit("--mem", "4G", "bash", "-c", f"PYTHONPATH=src python {TRAIN} resnet50 96")
    view = finished(box, job)
    assert view.reason == "out-of-memory" and view.peak_mem_mib <= 4096 and not view.notes


def test_run_gives_the_figure_to_try_though_it_has_no_log(cuda_box):
    too_much = "import torch; torch.empty(3000 * 2**20, dtype=torch.uint8, device='cuda')"
    said = cuda_box([11264]).gpuq("run", "--mem", "2G", "sh", "-c", f'python -c "{too_much}" 2>&1', code=1).stderr
    assert "ran out of GPU memory at 2G: ask for --mem" in said


def test_an_isolated_python_is_said_to_have_no_cap(cuda_box):
    box = cuda_box([11264])
    job = box.submit("--mem", "4G", "python", "-I", TRAIN, "resnet18", 8, 3, 0.7)
    assert finished(box, job).state == "succeeded"
    assert "python has no cap" in box.log(job) and "python has no cap" in box.gpuq("show", job).stdout


def test_a_peak_between_two_samples_is_logged(cuda_box):
    box = cuda_box([11264])
    brief = "import torch; torch.empty(3000 * 2**20, dtype=torch.uint8, device='cuda'); torch.cuda.empty_cache()"
    job = box.submit("--mem", "4400M", "python", "-c", brief, env={"SIMCUDA_CONTEXT_MIB": "700"})
    assert finished(box, job).peak_mem_mib == 3700 and "peak 3.6G of 4.3G" in box.log(job)


def test_capping_cudamallocasync_makes_no_context_on_the_other_cards(cuda_box):
    box = cuda_box()
    script = "import torch; torch.cuda.set_device(1); torch.empty(5000 * 2**20, dtype=torch.uint8, device='cuda')"
    backend = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    job = box.submit("--mem", "4G", "--gpus", 4, "python", "-c", script, env=backend)
    assert finished(box, job).reason == "out-of-memory" and "would exceed allowed memory" in box.log(job)
    assert box.ledger()[-1]["gpus"] == [1]


def test_pytorch_jobs_wait_while_cuda_does_not_start(cuda_box):
    box = cuda_box([11264])
    box.fault("no-cuda")
    job = box.submit("--mem", "2G", "python", "-c", "import torch; torch.ones(1, device='cuda')")
    box.when(job, lambda view: view.earlier and "CUDA does not start" in (view.message or ""), "to wait")
    box.fault("no-cuda", on=False)
    assert (finished(box, job).state, box.show(job).attempt) == ("succeeded", 2)


def test_doctor_reports_a_cap_that_does_not_hold_and_harms_no_job(cuda_box):
    box = cuda_box([11264])
    running = box.queue(simjob(7000), 7400)
    box.on_gpu(running)
    # With no hook in PyTorch, as if a new version had renamed what it patches.
    (box.work / "site").mkdir()
    (box.work / "site/sitecustomize.py").write_text(
        "import sys; sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != 'FrameworkFinder']"
    )
    done = box.gpuq("doctor", "--gpu", "--json", code=1, env={"PYTHONPATH": str(box.work / "site")})
    assert re.search(r"problem cap: PyTorch \S+ went past --mem 3G", json.loads(done.stdout)["bug_report"])
    assert (box.show(running).state, box.show(running).notes) == ("running", ())
    assert max(line["mib"] for line in box.ledger()[1:]) < 3072 + 256
