"""Measures what the start-up hook adds to each Python process of a job.

Usage: python benchmarks/hook_startup.py [--python PATH] [--runs N]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpuq.caps.environment import HOOK_FOLDER, job_environment


def environments(scratch: Path) -> dict[str, dict[str, str]]:
    bare = {"PATH": os.environ["PATH"]}
    job = job_environment(
        bare,
        gpus=[2, 3],
        capacities_mib=[11000, 11000],
        reserved_mib=4000,
        may_share=False,
        context_mib=500,
        peaks_folder=str(scratch),
    )
    for name in "writable", "read-only":
        shutil.copytree(HOOK_FOLDER, scratch / name, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions would not stop root from caching bytecode; a file in the cache's place does.
    (scratch / "read-only" / "__pycache__").touch()
    cached = job | {"PYTHONPATH": str(scratch / "writable")}
    read_only = job | {"PYTHONPATH": str(scratch / "read-only")}
    return {
        "bare interpreter": bare,
        "hook, bytecode cached": cached,
        "hook, read-only folder": read_only,
        "hook, read-only folder, GPUs corrected": read_only | {"CUDA_VISIBLE_DEVICES": "0"},
    }


def start_ms(python: str, environment: dict[str, str]) -> float:
    started = time.perf_counter()
    subprocess.run([python, "-c", "pass"], env=environment, stderr=subprocess.DEVNULL, check=True)
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the start-up hook's cost.")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--runs", type=int, default=300)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        cases = environments(Path(scratch))
        # Each round runs every case, so that a change in the machine's load falls on all alike.
        rounds = [[start_ms(options.python, case) for case in cases.values()] for _ in range(options.runs)]
    for position, name in enumerate(cases):
        total = statistics.median(times[position] for times in rounds)
        added = statistics.median(times[position] - times[0] for times in rounds)
        print(f"{name:40}{total:6.1f} ms {added:+6.2f} ms")


if __name__ == "__main__":
    main()
