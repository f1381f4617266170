"""The caps, under each installed framework. They use up to 7 GiB; `-rP` prints the figures and the error texts."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from gpuq.models.usage import LARGEST_CONTEXT_MIB
from tests.caps.jobs import EXAMPLES, FRAMEWORKS_PYTHON, Job, require

pytestmark = pytest.mark.gpu

RESERVED_MIB, FIRST_CAP_MIB = 4596, 4096
# simcuda's kernels compute nothing.
COMPUTES = "REAL_GPU" in os.environ

# Through gpuq's own Python and the official binding, and so not through the hook that is being tested.
ASK_THE_DRIVER = """
import pynvml, sys
pynvml.nvmlInit()
listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(sys.argv[1]))
print("held", next((process.usedGpuMemory >> 20 for process in listed if process.pid == int(sys.argv[2])), "nothing"))
"""
HELD = f"""
    import os, subprocess
    def show_held():
        ask = [{sys.executable!r}, "-I", "-c", {ASK_THE_DRIVER!r}, os.environ["TESTED_GPU"], str(os.getpid())]
        subprocess.run(ask, check=True)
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


@pytest.fixture
def job_with(machine, tmp_path: Path):
    def make(framework: str, submitted: dict[str, str] | None = None, **changes: Any) -> Job:
        require(framework)
        gpu = machine.gpu
        card = {"gpus": [gpu.index], "uuids": [gpu.uuid], "capacities_mib": [gpu.capacity_mib]}
        environment = machine.environment | {"TESTED_GPU": gpu.uuid} | (submitted or {})
        return Job(tmp_path, FRAMEWORKS_PYTHON, environment, **card | {"reserved_mib": RESERVED_MIB} | changes)

    return make


def held_mib(done: subprocess.CompletedProcess[str]) -> list[int]:
    """Fails for a process that the driver does not list."""
    return [int(mib) for mib in re.findall(r"held (\w+)", done.stdout)]


@pytest.mark.parametrize("framework", ALLOCATE)
def test_memory_grows_to_the_cap_and_no_further(job_with, framework: str) -> None:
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
    done = job_with(framework).run(HELD, ALLOCATE[framework], script, code=1)
    small, full = held_mib(done)
    assert 0 < small < LARGEST_CONTEXT_MIB
    if framework == "torch":  # its cap follows the context
        assert RESERVED_MIB - 128 <= full <= RESERVED_MIB + 32
    else:
        assert FIRST_CAP_MIB - 128 <= full - small <= FIRST_CAP_MIB + 32
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize("framework", ALLOCATE)
def test_a_first_tensor_over_the_cap_fails(job_with, framework: str) -> None:
    done = job_with(framework).run(ALLOCATE[framework], "allocate(5000)", code=1)
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_card_that_may_be_shared_is_uncapped_and_has_a_peak(job_with, framework: str) -> None:
    job = job_with(framework, reserved_mib=None, may_share=True)
    done = job.run(HELD, ALLOCATE[framework], "allocate(1); show_held(); allocate(5000)")
    assert 0 < held_mib(done)[0] < LARGEST_CONTEXT_MIB
    peak = job.peak()
    print(peak)
    assert peak and 5000 <= peak.tensors_mib <= 5100


@pytest.mark.parametrize(
    ("framework", "attempt", "error"),
    [
        ("torch", "import torch; torch.cuda.set_per_process_memory_fraction(1.0)", None),
        ("torch", "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'", None),
        ("torch", "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'", "would exceed allowed memory"),
        ("jax", "os.environ.update(XLA_CLIENT_MEM_FRACTION='.9', XLA_PYTHON_CLIENT_PREALLOCATE='true')", None),
    ],
)
def test_the_scripts_own_settings_leave_the_cap(job_with, framework: str, attempt: str, error: str | None) -> None:
    done = job_with(framework).run("import os", attempt, ALLOCATE[framework], "allocate(5000)", code=1)
    assert (error or OUT_OF_MEMORY[framework]) in done.stderr


@pytest.mark.parametrize(("framework", "example"), [("torch", "pytorch"), ("tensorflow", "tensorflow")])
def test_a_small_model_holds_little(job_with, framework: str, example: str) -> None:
    job = job_with(framework)
    train = f"import runpy; runpy.run_path({str(EXAMPLES / f'train_{example}.py')!r}, run_name='__main__')"
    assert 0 < held_mib(job.run(HELD, train, "show_held()"))[0] < LARGEST_CONTEXT_MIB + 200
    peak = job.peak()
    print(peak)
    assert peak and peak.tensors_mib < 200


def test_capping_pytorch_creates_no_context(job_with) -> None:
    script = "import torch; torch.cuda.init(); assert torch.cuda.get_per_process_memory_fraction(0) < 1"
    done = job_with("torch").run(HELD, script, "show_held(); torch.ones(1, device='cuda'); show_held()")
    assert re.fullmatch(r"held nothing\nheld \d+\n", done.stdout)


def test_pytorch_forks_before_and_after_it_starts_cuda(job_with) -> None:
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
            total = sum(batch.cuda().sum() for batch in loader)
            assert total == sum(range(64)) or not computes
    """
    job = job_with("torch")
    job.run(ALLOCATE["torch"], f"computes = {COMPUTES}", script)
    peak = job.peak()
    assert peak and (peak.tensors_mib, peak.pool_mib) == (1000, 1000)


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_peaks_are_read_during_graph_capture_and_survive_a_kill(job_with, backend: str) -> None:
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
        assert tensor[0] == 2 or not computes
        os.kill(os.getpid(), 9)
    """
    job = job_with("torch", submitted={"PYTORCH_CUDA_ALLOC_CONF": f"backend:{backend}"})
    job.run(ALLOCATE["torch"], f"computes = {COMPUTES}", script, code=-9)
    peak = job.peak()
    assert peak and 1000 <= peak.tensors_mib <= 1001


def test_torchruns_ranks_are_put_back_capped_and_added_up(job_with) -> None:
    rank = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "55"
        torch.distributed.init_process_group("gloo")
        kept = allocate(1000)
        assert torch.cuda.get_per_process_memory_fraction(0) < 1
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    job = job_with("torch")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = job.execute(job.python, *torchrun, job.write(ALLOCATE["torch"], rank))
    assert done.stderr.count("gpuq: this job was given GPU ") == 1
    peak = job.peak()
    assert peak and 2000 <= peak.tensors_mib <= 2002


@pytest.mark.parametrize("framework", ALLOCATE)
def test_a_running_process_gets_the_gpu_and_the_cap(job_with, framework: str) -> None:
    reserve = "assert not cuda_is_initialised(); reserve(); assert not cuda_is_initialised()"
    use = "allocate(1); assert cuda_is_initialised(); show_held(); allocate(5000)"
    # It starts with no GPU in sight, so the first allocation shows that CUDA read the new variables.
    job = job_with(framework, submitted={"CUDA_VISIBLE_DEVICES": ""})
    done = job.run_unreserved(HELD, f"import {framework}", reserve, ALLOCATE[framework], use, code=1)
    assert 0 < held_mib(done)[0] < LARGEST_CONTEXT_MIB
    assert OUT_OF_MEMORY[framework] in done.stderr


@pytest.mark.parametrize("visible", [True, False])
def test_asking_pytorch_for_a_gpu_initialises_cuda(job_with, machine, visible: bool) -> None:
    script = "import torch; torch.cuda.is_available(); print(cuda_is_initialised()); show_held()"
    job = job_with("torch", submitted={"CUDA_VISIBLE_DEVICES": machine.gpu.uuid * visible})
    assert job.run_unreserved(HELD, script).stdout == "True\nheld nothing\n"
