"""The seeded jobs that every contender is given."""

import random

from benchmarks.replay.streams import Job, burst

# `squatter` is `mixed` while a process outside the queue holds part of GPU 0.
WORKLOADS = ("sweep", "mixed", "heavy", "late", "squatter")
OUTSIDER_MIB = 7000
# What simjob takes beside its tensors. A workload's sizes are what the driver shows, and so include it.
CONTEXT_MIB = 450
SHORT_JOBS = 8


def jobs_of(workload: str, seed: int, seconds: float) -> list[Job]:
    return burst("mixed" if workload == "squatter" else workload, seed, seconds)


def simjob(
    tag: object, mib: int = 1, util: int = 0, seconds: float = 0, warmup_s: float = 0, late_mib: int | None = None
) -> list[str]:
    tensors_mib = max(1, mib - CONTEXT_MIB)
    options = {"mib": tensors_mib, "util": util, "seconds": f"{seconds:.2f}", "warmup": f"{warmup_s:.2f}", "tag": tag}
    if late_mib:
        options["late-mib"] = late_mib - CONTEXT_MIB
    return ["simjob", *(word for name, value in options.items() for word in (f"--{name}", str(value)))]


def arrival_times(seed: int, seconds: float) -> list[float]:
    """When short jobs are submitted, after long ones of `seconds` have started."""
    rng = random.Random(seed)
    return sorted(rng.uniform(0.1, 0.7) * seconds for _ in range(SHORT_JOBS))
