"""The start-up hook, with a stand-in for PyTorch."""

import ast
import shutil
import signal
import subprocess
import time
import zipfile
from pathlib import Path
from typing import Any

import pytest

from gpuq.caps.environment import HOOK_FOLDER
from gpuq.models.usage import FrameworkPeak

from .jobs import STAND_IN, Job

PEAK = FrameworkPeak(framework="PyTorch", tensors_mib=300, pool_mib=600, total_mib=1100, need_mib=809)
ALLOCATE = "import torch; torch.allocate(300); print(torch.fractions)"


def torch_job(folder: Path, version: str = "2.11.0+cu130", **changes: Any) -> Job:
    return Job(folder, submitted={"PYTHONPATH": str(STAND_IN), "STAND_IN_VERSION": version}, **changes)


def test_the_hook_parses_as_python_3_6() -> None:
    sources = [path.read_text() for path in Path(HOOK_FOLDER).glob("*.py")]
    assert sources
    for source in sources:
        ast.parse(source, feature_version=(3, 6))
        assert "__future__" not in source


def test_start_up_imports_nothing_and_leaves_the_path_as_it_was(tmp_path: Path) -> None:
    job = Job(tmp_path, submitted={"PYTHONPATH": ""})
    script = "import sys; print(sys.path, sorted(set(sys.modules) - {'sitecustomize', '_gpuq_hook'}))"
    hooked = job.run(script)
    del job.environment["PYTHONPATH"]
    assert (hooked.stdout, hooked.stderr) == (job.run(script).stdout, "")


def test_an_existing_sitecustomize_runs_and_keeps_its_name(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text("print('ran'); owner = 'ada'")
    job = Job(tmp_path, submitted={"PYTHONPATH": f"{tmp_path}:{STAND_IN}"})
    done = job.run("import sitecustomize; print(sitecustomize.owner)", ALLOCATE)
    assert done.stdout == "ran\nada\n{0: 0.4, 1: 0.4}\n"


def test_an_existing_sitecustomizes_error_is_still_reported(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text("import absent_module")
    assert "absent_module" in Job(tmp_path, submitted={"PYTHONPATH": str(tmp_path)}).run("pass").stderr


def test_a_job_outlives_the_hooks_files(tmp_path: Path) -> None:
    copy = shutil.copytree(HOOK_FOLDER, tmp_path / "hook")
    job = Job(tmp_path)
    job.environment["PYTHONPATH"] = f"{copy}:{STAND_IN}"
    remove = f"import os, shutil; shutil.rmtree({str(copy)!r}); os.environ['CUDA_VISIBLE_DEVICES'] = '3'"
    done = job.run(remove, ALLOCATE)
    assert (done.stdout, done.stderr) == ("{}\n", "")


def test_an_unknown_framework_layout_is_left_alone(tmp_path: Path) -> None:
    (tmp_path / "torch.py").write_text("print('my own torch')")
    done = Job(tmp_path).run("import torch")
    assert (done.stdout, done.stderr) == ("my own torch\n", "")


def test_a_missing_framework_is_still_missing(tmp_path: Path) -> None:
    done = Job(tmp_path).run("import sys; sys.path.clear(); import torch", code=1)
    assert done.stderr.endswith("No module named 'torch'\n")


def test_the_cap_survives_a_probe_for_the_framework(tmp_path: Path) -> None:
    probe = "import importlib.util, sys; assert importlib.util.find_spec('torch').origin.endswith('torch.py')"
    assert torch_job(tmp_path).run(probe, ALLOCATE).stdout == "{0: 0.4, 1: 0.4}\n"


def test_a_zipped_framework_imports(tmp_path: Path) -> None:
    with zipfile.ZipFile(tmp_path / "site.zip", "w") as archive:
        archive.write(STAND_IN / "torch.py", "torch.py")
        archive.writestr("other.py", "print('other')")
    job = Job(tmp_path, submitted={"PYTHONPATH": str(tmp_path / "site.zip")})
    done = job.run("import importlib.util; importlib.util.find_spec('torch'); import other, torch")
    assert (done.stdout, done.stderr) == ("other\n", "")


def test_a_script_can_lower_the_cap_but_not_raise_it(tmp_path: Path) -> None:
    script = """
        import torch
        assert not torch.fractions
        torch.allocate(1)
        torch.cuda.set_per_process_memory_fraction(0.1, 0)
        torch.cuda.set_per_process_memory_fraction(0.9, 1)
        print(torch.fractions)
    """
    assert torch_job(tmp_path).run(script).stdout == "{0: 0.1, 1: 0.4}\n"


def test_an_old_pytorch_is_capped_only_on_the_gpus_it_uses(tmp_path: Path) -> None:
    script = """
        import time, torch
        torch.allocate(1, device=1)
        deadline = time.monotonic() + 30
        while not torch.fractions and time.monotonic() < deadline:
            time.sleep(0.01)
        print(torch.fractions)
    """
    assert torch_job(tmp_path, "1.13.1").run(script).stdout == "{1: 0.4}\n"


def test_an_old_pytorch_on_one_gpu_is_capped_at_once(tmp_path: Path) -> None:
    assert torch_job(tmp_path, "1.13.1", gpus=[2]).run(ALLOCATE).stdout == "{0: 0.4}\n"


def test_whole_gpus_have_a_peak_and_no_cap(tmp_path: Path) -> None:
    job = torch_job(tmp_path, reserved_mib=None)
    assert job.run(ALLOCATE).stdout == "{}\n"
    assert job.peak() == PEAK


def test_the_peak_survives_the_scripts_reset(tmp_path: Path) -> None:
    job = torch_job(tmp_path)
    job.run(ALLOCATE, "torch._C._cuda_resetPeakMemoryStats(0); torch.allocate(5)")
    assert job.peak() == PEAK


def test_the_peak_survives_sigkill(tmp_path: Path) -> None:
    job = torch_job(tmp_path)
    argv = [job.python, job.write(ALLOCATE, "input()")]
    with subprocess.Popen(argv, env=job.environment, stdin=subprocess.PIPE) as process:
        deadline = time.monotonic() + 30
        while job.peak() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        process.kill()
    assert (process.returncode, job.peak()) == (-signal.SIGKILL, PEAK)


@pytest.mark.parametrize(("cards", "tensors_mib"), [("22", 600), ("23", 300)])
def test_forked_ranks_add_up_only_on_one_card(tmp_path: Path, cards: str, tensors_mib: int) -> None:
    script = """
        import multiprocessing, os, torch
        forking = multiprocessing.get_context("fork")
        both_running = forking.Barrier(2)
        def rank(card):
            os.environ["CUDA_VISIBLE_DEVICES"] = card
            torch.allocate(300)
            both_running.wait()
        for card in cards:
            forking.Process(target=rank, args=[card]).start()
    """
    job = torch_job(tmp_path)
    job.run(f"cards = {cards!r}", script)
    total_mib = 2 * tensors_mib + 500 * cards.count("2")
    sizes = {"pool_mib": 2 * tensors_mib, "total_mib": total_mib, "need_mib": 809 * cards.count("2")}
    assert job.peak() == PEAK.but(tensors_mib=tensors_mib, **sizes)


def test_a_missing_peaks_folder_costs_only_the_peak(tmp_path: Path) -> None:
    job = torch_job(tmp_path)
    job.peaks_folder.rmdir()
    done = job.run(ALLOCATE)
    assert (done.stdout, done.stderr, job.peak()) == ("{0: 0.4, 1: 0.4}\n", "", None)
