"""Runs Python under a job's environment, with no daemon."""

import os
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from gpuq.caps.environment import job_environment
from gpuq.caps.peaks import read_peaks
from gpuq.records.peaks import FrameworkPeak

EXAMPLES = Path(__file__).parents[2] / "examples"
STAND_IN = Path(__file__).parent / "stand_in"
FRAMEWORKS_PYTHON = os.environ.get("FRAMEWORKS_PYTHON", sys.executable)
# The hook has to run on older Pythons than gpuq does.
HOOK_PYTHON = os.environ.get("HOOK_PYTHON", sys.executable)


def environment_for(submitted: Mapping[str, str], **changes: Any) -> dict[str, str]:
    """By default, 4500 MiB on each of two 10000 MiB cards: a cap of 4000 MiB, or 0.4."""
    defaults: dict[str, Any] = {
        "gpus": [2, 3],
        "capacities_mib": [10000, 10000],
        "reserved_mib": 4500,
        "may_share": False,
        "context_mib": 500,
        "peaks_folder": "/nonexistent",
    }
    return job_environment(submitted, **defaults | changes)


def require(framework: str) -> None:
    search = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({framework!r}))"
    if subprocess.run([FRAMEWORKS_PYTHON, "-c", search]).returncode:
        pytest.skip(f"{FRAMEWORKS_PYTHON} has no {framework}")


class Job:
    def __init__(
        self, folder: Path, python: str = HOOK_PYTHON, submitted: Mapping[str, str] = {}, **changes: Any
    ) -> None:
        self.folder = folder
        self.python = python
        self.peaks_folder = folder / "peaks"
        self.peaks_folder.mkdir()
        self.environment = environment_for(
            {**os.environ, **submitted}, peaks_folder=str(self.peaks_folder), **changes
        )

    def write(self, *parts: str) -> str:
        script = self.folder / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, parts)))
        return str(script)

    def run(self, *parts: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        return self.execute(self.python, self.write(*parts), code=code)

    def execute(self, *argv: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(argv, env=self.environment, cwd=self.folder, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == code
        return done

    def peak(self) -> FrameworkPeak | None:
        return read_peaks(str(self.peaks_folder))
