"""gpuq works as users install it, away from the checkout. These tests download its dependencies."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*argv: str | Path, folder: Path, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def install_and_run_a_job(requirement: str | Path, folder: Path) -> None:
    venv = folder / "venv"
    run(sys.executable, "-m", "venv", venv, folder=folder)
    run(venv / "bin/pip", "install", requirement, folder=folder)

    def gpuq(*arguments: str) -> str:
        return run(venv / "bin/gpuq", *arguments, folder=folder, GPUQ_HOME=str(folder / "home"))

    try:
        job = gpuq("submit", "--quiet", "--gpus", "0", "sh", "-c", "echo hello from $GPUQ_JOB_ID").strip()
        gpuq("wait", job)
        assert f"hello from {job}" in gpuq("logs", job).splitlines()
    finally:
        gpuq("daemon", "stop")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Built from the source distribution, so that one is proved complete too."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, ROOT, folder=dist)
    (built,) = dist.glob("*.whl")
    return built


def test_the_wheel_holds_the_files_that_gpuq_never_imports(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        packed = {Path(name) for name in archive.namelist()}
    hook = {path.relative_to(ROOT) for path in ROOT.glob("gpuq/caps/hook/*.py")}
    units = {path.name for path in ROOT.glob("systemd/*") if path.suffix != ".md"}

    assert Path("gpuq/caps/hook/sitecustomize.py") in hook
    assert hook | {Path("gpuq/caps/preload.c")} <= packed
    assert units <= {path.name for path in packed}


def test_an_installed_wheel_runs_a_job(wheel: Path, tmp_path: Path) -> None:
    install_and_run_a_job(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is not a git checkout")
def test_an_install_from_a_git_url_runs_a_job(tmp_path: Path) -> None:
    install_and_run_a_job(f"git+{ROOT.as_uri()}", tmp_path)
