"""Prints the median milliseconds of each API call, as JSON: `python api_calls.py ENDED_JOB`."""

import json
import statistics
import sys
import time
from collections import defaultdict

import gpuq

RUNS = 20

times = defaultdict(list)


def timed(name, call, *arguments, **options):
    started = time.perf_counter()
    answer = call(*arguments, **options)
    times[name].append(1000 * (time.perf_counter() - started))
    return answer


ended = gpuq.Job(int(sys.argv[1]))
for seed in range(RUNS):
    job = timed("submit", gpuq.submit, ["simjob", "--tag", seed], mem="8G")
    timed("Job.info, waiting", job.info)
    timed("Job.cancel", job.cancel)
    sweep = timed("sweep", gpuq.sweep, ["simjob", "--tag", "{seed}"], {"seed": range(100)}, mem="8G")
    timed("Sweep.info", sweep.info)
    timed("Sweep.jobs", sweep.jobs)
    timed("Sweep.cancel", sweep.cancel)
    timed("Sweep.wait", sweep.wait)
    for call in (ended.info, ended.wait, ended.logs, ended.usage):
        timed(f"Job.{call.__name__}", call)
    timed("reserve", gpuq.reserve, "1G", wait=False).release()
    timed("require", gpuq.require, "1G")
    timed("gpu_memory", gpuq.gpu_memory)
    timed("freest_gpu", gpuq.freest_gpu)
print(json.dumps({name: statistics.median(values) for name, values in times.items()}))
