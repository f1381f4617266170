"""What only a card can show. Uses up to 6 GiB of GPU 0; `-rP` prints the figures and the error texts."""

import re
import subprocess
from pathlib import Path
from typing import Any

import pytest

from .jobs import EXAMPLES, FRAMEWORKS_PYTHON, Job, require

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="no GPU")]

RESERVED_MIB, CAP_MIB = 4596, 4096
LARGEST_CONTEXT_MIB = 1200

HELD = """
    import os, subprocess
    def show_held():
        query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
        rows = dict(row.split(", ") for row in subprocess.check_output(query, text=True).splitlines())
        print("held", rows.get(str(os.getpid()), 0), flush=True)
"""
ALLOCATE = {
    "torch": """
        import torch
        def allocate(mib): return torch.ones(mib * 2**18, device="cuda")
    """,
    "jax": """
        import jax
        def allocate(mib): return jax.numpy.ones(mib * 2**18).block_until_ready()
    """,
    "cupy": """
        import cupy
        def allocate(mib): return cupy.ones(mib * 2**18, "float32")
    """,
    "tensorflow": """
        import tensorflow as tf
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
        def allocate(mib): return tf.ones(mib * 2**18)
    """,
}
OUT_OF_MEMORY = {
    "torch": "CUDA out of memory. Tried to allocate",
    "jax": "RESOURCE_EXHAUSTED",
    "cupy": "limit set to:",
    "tensorflow": "ResourceExhaustedError",
}


def job_with(framework: str, folder: Path, **changes: Any) -> Job:
    require(framework)
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total,memory.reserved", "--format=csv,noheader"]
    total, reserved = map(int, re.findall(r"\d+", subprocess.check_output(query, text=True)))
    card: dict[str, Any] = {"gpus": [0], "capacities_mib": [total - reserved], "reserved_mib": RESERVED_MIB}
    return Job(folder, FRAMEWORKS_PYTHON, **card | changes)


def held_mib(done: subprocess.CompletedProcess[str]) -> list[int]:
    return [int(mib) for mib in re.findall(r"held (\d+)", done.stdout)]


@pytest.mark.parametrize("framework", ALLOCATE)
def test_memory_grows_to_the_cap_and_no_further(tmp_path: Path, framework: str) -> None:
    script = """
        allocate(1)
        show_held()
        kept = []
        try:
            while len(kept) < 96:
                kept.append(allocate(64))
        finally:
            show_held()
    """
    done = job_with(framework, tmp_path).run(HELD, ALLOCATE[framework], script, code=1)
    small, full = held_mib(done)
    assert 0 < small < LARGEST_CONTEXT_MIB
    assert CAP_MIB - 128 <= full - small <= CAP_MIB + 32
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize("framework", ALLOCATE)
def test_a_first_tensor_over_the_cap_fails(tmp_path: Path, framework: str) -> None:
    done = job_with(framework, tmp_path).run(ALLOCATE[framework], "allocate(5000)", code=1)
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_card_that_may_be_shared_is_uncapped_and_has_a_peak(tmp_path: Path, framework: str) -> None:
    job = job_with(framework, tmp_path, reserved_mib=None, may_share=True)
    done = job.run(HELD, ALLOCATE[framework], "allocate(1); show_held(); allocate(5000)")
    assert 0 < held_mib(done)[0] < LARGEST_CONTEXT_MIB
    peak = job.peak()
    print(peak)
    assert peak and 5000 <= peak.tensors_mib <= 5100


@pytest.mark.parametrize(
    ("framework", "attempt"),
    [
        ("torch", "import torch; torch.cuda.set_per_process_memory_fraction(1.0)"),
        ("torch", "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"),
        ("torch", "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'"),
        ("jax", "os.environ.update(XLA_CLIENT_MEM_FRACTION='.9', XLA_PYTHON_CLIENT_PREALLOCATE='true')"),
    ],
)
def test_the_scripts_own_settings_leave_the_cap(tmp_path: Path, framework: str, attempt: str) -> None:
    done = job_with(framework, tmp_path).run("import os", attempt, ALLOCATE[framework], "allocate(5000)", code=1)
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize(("framework", "example"), [("torch", "pytorch"), ("tensorflow", "tensorflow")])
def test_a_small_model_holds_little(tmp_path: Path, framework: str, example: str) -> None:
    job = job_with(framework, tmp_path)
    train = f"import runpy; runpy.run_path({str(EXAMPLES / f'train_{example}.py')!r}, run_name='__main__')"
    assert 0 < held_mib(job.run(HELD, train, "show_held()"))[0] < LARGEST_CONTEXT_MIB + 200
    peak = job.peak()
    print(peak)
    assert peak and peak.tensors_mib < 200


def test_capping_pytorch_creates_no_context(tmp_path: Path) -> None:
    script = "import torch; torch.cuda.init(); assert torch.cuda.get_per_process_memory_fraction(0) < 1"
    assert held_mib(job_with("torch", tmp_path).run(HELD, script, "show_held()")) == [0]


def test_pytorch_forks_before_and_after_it_starts_cuda(tmp_path: Path) -> None:
    script = """
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=allocate, args=[1000])
        child.start()
        child.join()
        assert child.exitcode == 0
        kept = allocate(500)
        loader = torch.utils.data.DataLoader(
            range(64), batch_size=8, num_workers=2, pin_memory=True, multiprocessing_context="fork"
        )
        for epoch in range(3):
            assert sum(batch.cuda().sum() for batch in loader) == sum(range(64))
    """
    job = job_with("torch", tmp_path)
    job.run(ALLOCATE["torch"], script)
    peak = job.peak()
    assert peak and (peak.tensors_mib, peak.pool_mib) == (1000, 1000)


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_peaks_are_read_during_graph_capture_and_survive_a_kill(tmp_path: Path, backend: str) -> None:
    script = """
        import glob, json, os, time
        def wait_for_a_reading():
            start = time.monotonic()
            while time.monotonic() < start + 30:
                paths = glob.glob("peaks/*.json")
                if paths and os.path.getsize(paths[0]) and json.load(open(paths[0]))["last_s"] > start:
                    return
                time.sleep(0.05)
        tensor = allocate(1000)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensor += 1
            wait_for_a_reading()
        graph.replay()
        assert tensor[0] == 2
        os.kill(os.getpid(), 9)
    """
    job = job_with("torch", tmp_path, submitted={"PYTORCH_CUDA_ALLOC_CONF": f"backend:{backend}"})
    job.run(ALLOCATE["torch"], script, code=-9)
    peak = job.peak()
    assert peak and 1000 <= peak.tensors_mib <= 1001


def test_torchruns_ranks_are_put_back_capped_and_added_up(tmp_path: Path) -> None:
    rank = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "5"
        torch.distributed.init_process_group("gloo")
        kept = allocate(1000)
        assert torch.cuda.get_per_process_memory_fraction(0) < 1
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    job = job_with("torch", tmp_path)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = job.execute(job.python, *torchrun, job.write(ALLOCATE["torch"], rank))
    assert done.stderr.count("gpuq: this job was given GPU 0") == 1
    peak = job.peak()
    assert peak and 2000 <= peak.tensors_mib <= 2002


@pytest.mark.parametrize("framework", ALLOCATE)
def test_a_running_process_gets_the_gpu_and_the_cap(tmp_path: Path, framework: str) -> None:
    reserve = "assert not cuda_is_initialised(); reserve(); assert not cuda_is_initialised()"
    use = "allocate(1); assert cuda_is_initialised(); show_held(); allocate(5000)"
    # It starts with no GPU in sight, so the first allocation shows that CUDA read the new variables.
    job = job_with(framework, tmp_path, submitted={"CUDA_VISIBLE_DEVICES": ""})
    done = job.run_unreserved(HELD, f"import {framework}", reserve, ALLOCATE[framework], use, code=1)
    assert 0 < held_mib(done)[0] < LARGEST_CONTEXT_MIB
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize("visible", ["0", ""])
def test_asking_pytorch_for_a_gpu_initialises_cuda(tmp_path: Path, visible: str) -> None:
    script = "import torch; torch.cuda.is_available(); print(cuda_is_initialised()); show_held()"
    job = job_with("torch", tmp_path, submitted={"CUDA_VISIBLE_DEVICES": visible})
    assert job.run_unreserved(HELD, script).stdout == "True\nheld 0\n"
