"""Installs what is raced: the peers' packaged builds, and gpuq as one commit has it."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEBIAN = {
    "slurm": ["slurmctld", "slurmd", "slurm-client", "munge"],
    "task-spooler": ["task-spooler"],
    "gflow": ["tmux"],
    "rq": ["redis-server"],
    "gpuq": ["redis-server"],
}
# Each is published by the program's own makers. The recipes in queues.py depend on these versions.
PYPI = {"hyperqueue": "hyperqueue==0.27.0", "gflow": "runqd==0.4.18", "rq": "rq==3.1.0"}
CONDA_FORGE = {"pueue": "pueue=4.0.3"}


class RaceError(Exception):
    """The race cannot go on, for the reason given."""


def output_of(*argv, **options) -> str:
    words = list(map(str, argv))
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    except FileNotFoundError:
        raise RaceError(f"{words[0]} is not installed.") from None
    if done.returncode:
        raise RaceError(f"`{' '.join(words)}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def commit_id(name: str) -> str:
    return output_of("git", "-C", ROOT, "rev-parse", "--short", f"{name}^{{commit}}")


def prefix_of(queue: str, tools: Path, commit: str) -> Path:
    return tools / (f"gpuq-{commit}" if queue == "gpuq" else queue)


def version_of(queue: str, commit: str) -> str:
    if queue == "gpuq":
        return commit
    if requirement := (PYPI | CONDA_FORGE).get(queue):
        return requirement.rpartition("=")[2]
    return output_of("dpkg-query", "--show", "--showformat=${source:Upstream-Version}", DEBIAN[queue][0])


def install(queues: list[str], tools: Path, commit: str) -> None:
    tools.mkdir(parents=True, exist_ok=True)
    with (tools / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _install_debian({"iproute2"}.union(*(DEBIAN.get(queue, []) for queue in queues)))
        for queue in queues:
            prefix = prefix_of(queue, tools, commit)
            finished = prefix / f"installed-{version_of(queue, commit)}"
            if not finished.exists():
                print(f"Installing {queue}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                _install_into(prefix, queue, commit)
                prefix.mkdir(exist_ok=True)
                finished.touch()


def _install_debian(packages: set[str]) -> None:
    listed = output_of("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n").splitlines()
    if missing := sorted(name for name in packages if f"{name} installed" not in listed):
        print(f"Installing {', '.join(missing)}", file=sys.stderr)
        unattended = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        output_of("apt-get", "update")
        output_of("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=unattended)


def _install_into(prefix: Path, queue: str, commit: str) -> None:
    if queue == "gpuq":
        with tempfile.TemporaryDirectory() as source:
            output_of("git", "-C", ROOT, "archive", "--output", f"{source}/source.tar", commit)
            output_of("tar", "--extract", "--file", "source.tar", cwd=source)
            _pip_install(prefix, "--constraint", f"{source}/requirements-dev.txt", source)
    elif queue in PYPI:
        _pip_install(prefix, PYPI[queue])
    elif queue in CONDA_FORGE:
        output_of("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", CONDA_FORGE[queue])


def _pip_install(prefix: Path, *arguments: str) -> None:
    output_of(sys.executable, "-m", "venv", prefix)
    output_of(prefix / "bin/pip", "install", *arguments)
