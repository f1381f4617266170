"""Caps for a process that is already running, with stand-ins for PyTorch and the CUDA driver."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpuq.models.usage import FrameworkPeak

from .jobs import STAND_IN, Job

DRIVER = """
    static int status = 3;
    int cuInit(unsigned flags) { return status = 0; }
    int cuDeviceGetCount(int *count) { return status; }
"""


def notebook(folder: Path, **submitted: str) -> Job:
    return Job(folder, sys.executable, {"PYTHONPATH": str(STAND_IN), **submitted})


@pytest.mark.parametrize("earlier", ["pass", "import torch"])
def test_a_framework_is_capped_whenever_it_was_imported(tmp_path: Path, earlier: str) -> None:
    later = "reserve(); import torch; torch.allocate(300); print(torch.fractions)"
    done = notebook(tmp_path).run_unreserved(earlier, later)
    assert (done.stdout, done.stderr) == ("{0: 0.4, 1: 0.4}\n", "")


def test_the_process_and_its_children_are_kept_on_their_gpus(tmp_path: Path) -> None:
    script = """
        import subprocess, sys
        reserve()
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        child = "import torch; torch.allocate(1); print(torch.fractions)"
        print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
        subprocess.run([sys.executable, "-c", child])
    """
    done = notebook(tmp_path).run_unreserved(script)
    assert done.stdout == "3\n{0: 0.4}\n"
    assert done.stderr.count("gpuq: this job was given GPUs 2,3") == 1


def test_the_undo_restores_the_environment_and_lifts_the_guard_and_the_cap(tmp_path: Path) -> None:
    script = """
        import torch
        before = dict(os.environ)
        undo = reserve()
        assert "XLA_CLIENT_MEM_FRACTION" not in os.environ
        os.environ["CUPY_GPU_MEMORY_LIMIT"] = "10%"
        undo()
        assert os.environ == before | {"CUPY_GPU_MEMORY_LIMIT": "10%"}
        os.environ["CUDA_VISIBLE_DEVICES"] = "7"
        torch.allocate(1)
        print(os.environ["CUDA_VISIBLE_DEVICES"], torch.fractions)
    """
    done = notebook(tmp_path, CUDA_VISIBLE_DEVICES="0", XLA_CLIENT_MEM_FRACTION=".9").run_unreserved(script)
    assert (done.stdout, done.stderr) == ("7 {}\n", "")


def test_the_peak_ends_at_the_undo(tmp_path: Path) -> None:
    job = notebook(tmp_path)
    job.run_unreserved("import torch; undo = reserve(); torch.allocate(300); undo(); torch.allocate(900)")
    assert job.peak() == FrameworkPeak(framework="PyTorch", tensors_mib=300, pool_mib=600, total_mib=1100, need_mib=809)


def test_a_second_reservation_has_its_own_cap_and_outlasts_the_first_ones_undo(tmp_path: Path) -> None:
    script = """
        import torch
        undo = reserve()
        undo()
        reserve(GPUQ_JOB_CAP_MIB="1000")
        undo()
        torch.allocate(1)
        print(torch.fractions)
    """
    done = notebook(tmp_path).run_unreserved(script)
    assert (done.stdout, done.stderr) == ("{0: 0.1, 1: 0.1}\n", "")


def test_a_reservation_inside_a_job_gives_way_to_the_job_again(tmp_path: Path) -> None:
    script = """
        import os, torch
        from gpuq.caps.environment import job_environment
        from gpuq.caps.in_process import apply
        before = dict(os.environ)
        whole = dict(reserved_mib=None, may_share=False, context_mib=500, peaks_folder="inner")
        undo = apply(job_environment(os.environ, gpus=[0], capacities_mib=[10000], **whole))
        print(os.environ["CUDA_VISIBLE_DEVICES"], os.getenv("CUPY_GPU_MEMORY_LIMIT"))
        undo()
        assert os.environ == before
        torch.allocate(1)
        print(torch.fractions)
    """
    done = notebook(tmp_path).run(script)
    assert (done.stdout, done.stderr) == ("0 None\n{0: 0.4, 1: 0.4}\n", "")


def test_asking_about_cuda_neither_loads_nor_initialises_it(tmp_path: Path) -> None:
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    script = """
        import ctypes, pathlib
        print(cuda_is_initialised(), "libcuda" in pathlib.Path("/proc/self/maps").read_text())
        driver = ctypes.CDLL("libcuda.so.1")
        print(cuda_is_initialised(), cuda_is_initialised())
        driver.cuInit(0)
        print(cuda_is_initialised())
    """
    done = notebook(tmp_path, LD_LIBRARY_PATH=str(tmp_path)).run_unreserved(script)
    assert done.stdout == "False False\nFalse False\nTrue\n"
