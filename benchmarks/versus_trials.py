"""One side of versus.py: reads the name of a trial, and prints its figures as JSON. Lower is better in all of them.

It runs against each version's own code, so it uses only names that both have.
"""

import json
import resource
import statistics
import sys
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks.costs import ONE_GPU, STAMP, fill_queue, new_box, own_processes, pss_mib, wait
from tests.box import until

BATCH = 40
STARTS = 10
# In a job, so with whatever gpuq adds to the start of a Python.
TIME_PYTHON = f"""
import resource, subprocess, sys
for _ in range({STARTS}):
    subprocess.run([sys.executable, "-c", ""], check=True)
print(1000 * sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) / {STARTS})
"""


def cpu_s(box):
    """Of gpuq's processes, and of all the children that they have waited for."""
    total = 0
    for process in own_processes(box):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Trials:
    def __init__(self, one_gpu, four_gpus):
        self._one_gpu, self._box = one_gpu, four_gpus
        self._drained = False

    def start(self):
        for box in (self._one_gpu, self._box):
            wait(box, box.start().queue(["true"]))
        return {}

    def idle(self):
        until(lambda: len(self._box.processes("worker")) == 2, "the spare workers to be trimmed")
        return {"Idle memory of gpuq and Redis, MiB PSS": pss_mib(self._box)}

    def _batch(self, box, argv):
        box.gpuq("drain")
        ids = fill_queue(box, argv, BATCH)
        box.gpuq("resume")
        wait(box, ids[-1])
        return [wait(box, job_id) for job_id in ids]

    def hand_over(self):
        stamps = sorted(float(_first_line(job)) for job in self._batch(self._one_gpu, STAMP))
        return {"Job end to next start, ms": 1000 * statistics.median(b - a for a, b in pairwise(stamps))}

    def no_op_jobs(self):
        before = cpu_s(self._box)
        jobs = self._batch(self._box, ["true"])
        seconds = max(job.ended_at for job in jobs) - min(job.started_at for job in jobs)
        return {
            "A no-op job, four at a time, ms": 1000 * seconds / BATCH,
            "Its CPU time, from submit to end, ms": 1000 * (cpu_s(self._box) - before) / BATCH,
        }

    def python_start(self):
        job = wait(self._box, self._box.queue([sys.executable, "-c", TIME_PYTHON], 1024))
        return {"A Python's start in a job, ms of CPU": float(_first_line(job))}

    def submit(self):
        return self._command("submit", "--mem", "1G", "true")

    def status(self):
        return self._command("status")

    def _command(self, name, *arguments):
        """On a drained machine, so that no job's start is timed with it."""
        if not self._drained:
            self._box.gpuq("drain")
            self._drained = True
        began, before = time.perf_counter(), _children_cpu_s()
        self._box.gpuq(name, *arguments)
        seconds, used_s = time.perf_counter() - began, _children_cpu_s() - before
        return {f"`gpuq {name}`, ms": 1000 * seconds, f"`gpuq {name}`, ms of CPU": 1000 * used_s}


def _first_line(job):
    return Path(job.log).read_text().partition("\n")[0]


def _children_cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


if __name__ == "__main__":
    with new_box(ONE_GPU) as small, new_box() as large:
        trials = Trials(small, large)
        for line in sys.stdin:
            print(json.dumps(getattr(trials, line.strip())()), flush=True)
