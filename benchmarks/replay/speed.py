"""What the policy costs with many jobs waiting: `python -m benchmarks.replay.speed`."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from benchmarks.replay.machine import CAPACITY_MIB, GPUS
from gpuq.models.request import Resources
from gpuq.models.settings import Scheduling
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.capacity import as_running
from gpuq.scheduler.estimator import PAST_RUNS_A_PROGRAM, Estimator, RunStats, signature_of
from gpuq.scheduler.explain import explain, queue_order
from gpuq.scheduler.plan import finished_round, plan
from gpuq.scheduler.snapshot import Card, Snapshot, WaitingJob

REQUESTS = {
    "alike": [Resources(mem_mib=3072)],
    "auto": [Resources(auto_mem=True)],
    "varied": [Resources(gpus=gpus, mem_mib=gib * 1024) for gpus in (1, 2, 4) for gib in range(2, 11)],
}


def milliseconds(call: Callable[[], object], times: int) -> float:
    samples = []
    for _ in range(times):
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return 1000 * median(samples)


def measure(users: int, jobs: int, requests: list[Resources]) -> list[float]:
    rng = random.Random(1)
    waiting = [
        WaitingJob(
            id=number,
            user=user,
            resources=rng.choice(requests),
            signature=signature_of(user, "/", ["python", "train.py", "--seed", str(number)]),
            since=0,
        )
        for number in range(jobs + 3 * GPUS)
        for user in [f"user{number % users}"]
    ]
    estimator = Estimator()
    for number in range(users * PAST_RUNS_A_PROGRAM):
        signature = signature_of(f"user{number % users}", "/", ["python", "train.py", f"--run={number}"])
        seconds = rng.uniform(600, 1200)
        estimator.learn(RunStats(signature=signature, gpus=1, seconds=seconds, succeeded=True, peak_mib=2600, util=30))
    running = [
        replace(as_running(waiting.pop(), (gpu,), 3072, -place), used_mib={gpu: 2600}, util={gpu: 30})
        for place, gpu in enumerate([*range(GPUS)] * 3)
    ]
    backlog = Backlog()
    load_ms = milliseconds(lambda: list(map(backlog.add, waiting)), 1)
    full = Snapshot(
        cards=[Card(index=gpu, uuid="", name="", capacity_mib=CAPACITY_MIB) for gpu in range(GPUS)],
        running=running,
        backlog=backlog,
        estimator=estimator,
        rules=Scheduling(),
        cores=16,
        ram_mib=128 * 1024,
    )
    freed = replace(full, running=running[1:])
    return [
        load_ms,
        milliseconds(lambda: plan(full, 60), 200),
        milliseconds(lambda: plan(freed, 60), 200),
        milliseconds(lambda: queue_order(full, 60, 200), 10),
        milliseconds(lambda: explain(finished_round(full, 60), range(200), detail=False), 10),
        milliseconds(lambda: explain(finished_round(full, 60), [jobs - 1], detail=True), 10),
    ]


def main() -> None:
    headings = ["load", "plan, full", "a job ended", "order 200", "explain 200", "1 in detail"]
    print(f"{'median ms':32}" + "".join(f"{heading:>13}" for heading in headings))
    for users, jobs in [(1, 64), (20, 10_000), (20, 100_000)]:
        for name, requests in REQUESTS.items():
            figures = "".join(f"{figure:13.2f}" for figure in measure(users, jobs, requests))
            print(f"{f'{jobs:,} {name} jobs of {users}':32}{figures}")


if __name__ == "__main__":
    main()
