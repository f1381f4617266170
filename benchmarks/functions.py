"""Times calls of a trivial function: gpuq.Executor, beside submitit on Debian's Slurm and submitit's local executor.

Usage: sudo python -m benchmarks.functions [--calls 1000] [--submitit PYTHON_WITH_SUBMITIT]

Each runs alone, on four simulated GPUs and with a GPU for each call. submitit's `result` looks only once a second,
so it is polled every 5 ms here. Its local executor has no queue, so it is given four calls at a time.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.race.lane import INIT, NAMESPACES
from benchmarks.race.machine import Machine
from benchmarks.race.queues import QUEUES
from benchmarks.race.tools import ROOT, RaceError, install, output_of

CARDS = 4
LABELS = {"gpuq": "gpuq.Executor", "slurm": "submitit on Slurm", "local": "submitit, local"}
DRIVER = f"""
import json, statistics, sys, time

kind, singles, calls = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def double(x):
    return 2 * x

if kind == "gpuq":
    import gpuq
    executor = gpuq.Executor()
    one = lambda x: executor.submit(double, x).result()
    many = lambda xs: list(executor.map(double, xs))
else:
    import submitit
    executor = submitit.AutoExecutor("submitit", cluster=kind)
    if kind == "slurm":
        executor.update_parameters(slurm_gres="gpu:1", slurm_array_parallelism=calls)

    def result(job):
        while not job.done():
            time.sleep(0.005)
        return job.result()

    def in_turns(xs):
        jobs = []
        for x in xs:
            while sum(not job.done() for job in jobs[-4 * {CARDS}:]) >= {CARDS}:
                time.sleep(0.005)
            jobs.append(executor.submit(double, x))
        return jobs

    one = lambda x: result(executor.submit(double, x))
    many = lambda xs: list(map(result, executor.map_array(double, xs) if kind == "slurm" else in_turns(xs)))

def seconds(call, argument, expected):
    began = time.perf_counter()
    assert call(argument) == expected
    return time.perf_counter() - began

one(0)
single_s = statistics.median(seconds(one, x, 2 * x) for x in range(singles))
with open("seconds.json", "w") as file:
    json.dump([single_s, seconds(many, range(calls), list(range(0, 2 * calls, 2)))], file)
"""


def run_inside(kind, python, singles, calls):
    machine = Machine(CARDS, Path(sys.prefix))
    if kind != "local":
        QUEUES[kind](machine, "whole").start()
    machine.run(python, "-c", DRIVER, kind, singles, calls)


def measure(kind, python, singles, calls):
    """In namespaces of its own, so that all that it starts ends with it."""
    with tempfile.TemporaryDirectory(prefix="gpuq-functions-", ignore_cleanup_errors=True) as folder:
        inside = f"import {__spec__.name} as it; it.run_inside{(kind, python, singles, calls)}"
        argv = [*NAMESPACES, *INIT, sys.executable, "-c", inside]
        if subprocess.call(argv, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}):
            raise RaceError(f"{LABELS[kind]} could not be timed.")
        return json.loads(Path(folder, "seconds.json").read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.functions", description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=1000, help="in the map")
    parser.add_argument("--singles", type=int, default=9, help="calls that are timed one at a time")
    parser.add_argument("--submitit", default=sys.executable, metavar="PYTHON", help="one that has submitit")
    options = parser.parse_args()
    version = output_of(options.submitit, "-c", "import submitit; print(submitit.__version__)")
    with tempfile.TemporaryDirectory() as tools:
        install(["slurm"], Path(tools), "HEAD")
    compileall.compile_dir(ROOT / "gpuq", quiet=1)  # as in an installed copy
    print(f"| submitit {version} | One call | A map of {options.calls:,} |\n|---|---|---|")
    for kind, label in LABELS.items():
        python = sys.executable if kind == "gpuq" else os.path.abspath(options.submitit)
        single_s, map_s = measure(kind, python, options.singles, options.calls)
        print(f"| {label} | {1000 * single_s:,.0f} ms | {map_s:,.1f} s |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except RaceError as error:
        sys.exit(str(error))
