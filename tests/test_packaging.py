"""gpuq works as users install it, away from the checkout. These tests download its dependencies."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from select import select

import pytest

from tests.box import until

ROOT = Path(__file__).resolve().parent.parent

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(*argv: str | Path, folder: Path, **variables: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(argv, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{argv} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


class Environment:
    """A virtual environment, with a personal queue of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.bin = folder, folder / "venv/bin"
        self.variables = {"GPUQ_HOME": str(folder / "home")}
        run(sys.executable, "-m", "venv", self.bin.parent, folder=folder)

    def install(self, *requirements: str | Path) -> dict[str, str]:
        """Returns the version of every package that the environment then has."""
        run(self.bin / "pip", "install", *requirements, folder=self.folder)
        listed = json.loads(run(self.bin / "pip", "list", "--format=json", folder=self.folder))
        return {package["name"]: package["version"] for package in listed}

    def gpuq(self, *arguments: str) -> str:
        return run(self.bin / "gpuq", *arguments, folder=self.folder, **self.variables)

    @contextmanager
    def in_terminal(self, *arguments: str) -> Iterator[subprocess.Popen]:
        ours, theirs = os.openpty()
        environment = os.environ | self.variables | {"TERM": "xterm"}
        streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.PIPE}
        with subprocess.Popen([self.bin / "gpuq", *arguments], cwd=self.folder, env=environment, **streams) as process:
            process.terminal = ours
            try:
                yield process
            finally:
                process.kill()
                os.close(ours)
                os.close(theirs)

    def refusal(self, *arguments: str) -> str:
        with self.in_terminal(*arguments) as process:
            (sentence,) = process.communicate(timeout=60)[1].decode().splitlines()
        assert process.returncode == 2, sentence
        return sentence

    def run_a_job(self) -> None:
        try:
            job = self.gpuq("submit", "--quiet", "--gpus", "0", "sh", "-c", "echo hello from $GPUQ_JOB_ID").strip()
            self.gpuq("wait", job)
            assert f"hello from {job}" in self.gpuq("logs", job).splitlines()
            for command in ("status", "show", "usage", "report"):
                self.gpuq(command)
        finally:
            self.gpuq("daemon", "stop")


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


@pytest.fixture(scope="module")
def research(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Environment:
    """A researcher's environment, with the current releases of common libraries, and then gpuq without extras."""
    environment = Environment(tmp_path_factory.mktemp("research"))
    environment.before = environment.install("typer", "pydantic", "psutil", "filelock")
    environment.after = environment.install(wheel)
    return environment


def test_the_base_install_changes_no_version_and_adds_little(research: Environment) -> None:
    added = sorted(research.after.keys() - research.before.keys())
    print("added:", *added)
    assert research.before.items() <= research.after.items()
    assert len(added) <= 12, added


def test_an_installed_wheel_runs_a_job(research: Environment) -> None:
    research.run_a_job()
    run(research.bin / "python", "-c", "from gpuq import *; import gpuq.admin.installation", folder=research.folder)


def test_slurms_commands_find_the_wheels_python_by_themselves(research: Environment) -> None:
    sbatch = Path(research.gpuq("slurm-path").strip(), "sbatch")
    options = ["--wait", "--output=slurm.out", "--wrap", "srun -n2 echo hello"]
    try:
        run(sbatch, *options, folder=research.folder, **research.variables | {"PATH": os.environ["PATH"]})
    finally:
        research.gpuq("daemon", "stop")
    assert (research.folder / "slurm.out").read_text().startswith("hello\nhello\n")


def test_status_can_be_watched_without_extras(research: Environment) -> None:
    with research.in_terminal("status", "--watch") as process:
        until(lambda: select([process.terminal], [], [], 0)[0] and b"Ctrl-C" in os.read(process.terminal, 65536))


def test_a_missing_extra_gets_a_command_that_installs_it(research: Environment) -> None:
    features = {"top": ["top"], "web": ["web"], "plot": ["usage", "--plot", "a.png"]}
    for extra, arguments in (features | {"notify": ["submit", "--notify", "true"]}).items():
        sentence = research.refusal(*arguments)
        assert f"[{extra}]" in sentence
    command = re.search("`(.*)`", sentence)[1]
    python = shlex.split(command)[0]
    sender = python, "-m", "gpuq.execution.notifier", "title", "body"
    assert command in run(*sender, folder=research.folder)  # this goes to the job's log

    run("sh", "-c", command, folder=research.folder)
    run(research.bin / "python", "-c", "from gpuq.extras import require; require('notify', '')", folder=research.folder)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is not a git checkout")
def test_an_install_from_a_git_url_runs_a_job(tmp_path: Path) -> None:
    environment = Environment(tmp_path)
    environment.install(f"git+{ROOT.as_uri()}")
    environment.run_a_job()
