"""Prints the median milliseconds of each API call, as JSON: `python api_calls.py ENDED_JOB ENDED_SWEEP`."""

import json
import statistics
import sys
import time
from collections import defaultdict

import gpuq

RUNS = 20
CALLS = 3  # each starts a Python

times = defaultdict(list)


def timed(name, call, *arguments, **options):
    started = time.perf_counter()
    answer = call(*arguments, **options)
    times[name].append(1000 * (time.perf_counter() - started))
    return answer


ended, compared = gpuq.Job(sys.argv[1]), gpuq.Sweep(sys.argv[2])
for seed in range(RUNS):
    job = timed("submit", gpuq.submit, ["simjob", "--tag", seed], mem="8G")
    timed("Job.info, waiting", job.info)
    timed("Job.cancel", job.cancel)
    held = gpuq.submit(["simjob"], mem="8G", hold=True)
    timed("Job.release", held.release)
    held.cancel()
    sweep = timed("sweep", gpuq.sweep, ["simjob", "--tag", "{seed}"], {"seed": range(100)}, mem="8G")
    timed("Sweep.info", sweep.info)
    timed("Sweep.jobs", sweep.jobs)
    timed("Sweep.cancel", sweep.cancel)
    timed("Sweep.wait", sweep.wait)
    for call in (ended.info, ended.wait, ended.logs, ended.usage, ended.results):
        timed(f"Job.{call.__name__}", call)
    timed("Sweep.results", compared.results)
    timed("history", lambda: list(gpuq.history(limit=10)))
    booking = timed("book", gpuq.book, gpus=1, begin="1d", time="1m")
    timed("bookings", gpuq.bookings)
    timed("cancel_booking", gpuq.cancel_booking, booking)
    timed("reserve", gpuq.reserve, "1G", wait=False).release()
    timed("require", gpuq.require, "1G")
    timed("gpu_memory", gpuq.gpu_memory)
    timed("freest_gpu", gpuq.freest_gpu)
with gpuq.Executor(gpus=0) as executor:
    for number in range(CALLS):
        future = timed("Executor.submit", executor.submit, abs, number)
        timed("Executor, a call's result", future.result)
print(json.dumps({name: statistics.median(values) for name, values in times.items()}))
