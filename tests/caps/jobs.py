"""Runs Python under a job's environment, with no daemon."""

import os
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from gpuq.caps.environment import job_environment
from gpuq.caps.peaks import framework_peak, read_all_reports
from gpuq.models.usage import FrameworkPeak

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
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


def read_peaks(folder: Path) -> FrameworkPeak | None:
    return framework_peak(read_all_reports(str(folder)), 500)


class Job:
    def __init__(
        self, folder: Path, python: str = HOOK_PYTHON, submitted: Mapping[str, str] = {}, **changes: Any
    ) -> None:
        self.folder = folder
        self.python = python
        self.peaks_folder = folder / "peaks"
        self.peaks_folder.mkdir()
        self.submitted = {**os.environ, **submitted}
        self.environment = environment_for(self.submitted, peaks_folder=str(self.peaks_folder), **changes)

    def write(self, *parts: str) -> str:
        script = self.folder / "script.py"
        script.write_text("\n".join(map(textwrap.dedent, parts)))
        return str(script)

    def run(self, *parts: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        return self.execute(self.python, self.write(*parts), code=code)

    def run_unreserved(self, *parts: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        """Starts outside the job, as a notebook does. The script's `reserve()` takes on its environment."""
        changed = dict(self.environment.items() - self.submitted.items())
        removed = self.submitted.keys() - self.environment.keys()
        prelude = f"""
            import os, sys
            # gpuq/__init__.py is left out, since it needs a newer Python than TensorFlow has a build for.
            sys.modules["gpuq"] = type(sys)("gpuq")
            sys.modules["gpuq"].__path__ = [{str(ROOT / "gpuq")!r}]
            from gpuq.caps.in_process import apply, cuda_is_initialised
            def reserve(**more):
                kept = {{name: value for name, value in os.environ.items() if name not in {list(removed)}}}
                return apply(kept | {changed} | more)
        """
        return self._execute([self.python, self.write(prelude, *parts)], self.submitted, code)

    def execute(self, *argv: str, code: int = 0) -> subprocess.CompletedProcess[str]:
        return self._execute(argv, self.environment, code)

    def _execute(
        self, argv: Sequence[str], environment: Mapping[str, str], code: int
    ) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(argv, env=environment, cwd=self.folder, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == code
        return done

    def peak(self) -> FrameworkPeak | None:
        return read_peaks(self.peaks_folder)
