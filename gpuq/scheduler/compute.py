"""How much of a card's time jobs want, measured where they run and remembered where they do not yet."""

from __future__ import annotations

from typing import NamedTuple

from gpuq.scheduler.capacity import GpuCapacity
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob

# A run says how busy another will be only if it used about as much memory as that one asks for.
ALIKE_FROM = 0.7


class Demand(NamedTuple):
    """How much of a card's time is wanted, counting jobs that are still starting up."""

    percent: float
    certain: bool  # or else it leaves out a job of which nothing is known


def expected_util(job: WaitingJob | RunningJob, snapshot: Snapshot) -> float | None:
    signature = job.signature
    runs = snapshot.estimator.program(signature).utils + [
        (other.signature.words, max(other.used_mib.values(), default=None), max(other.util.values()))
        for other in snapshot.running
        if other.signature.program == signature.program and other.util and other.user == job.user
    ]
    alike = [util for words, _, util in runs if words == signature.words]
    if not alike and (asked := job.resources.mem_mib):
        alike = [util for _, mib, util in runs if mib and asked * ALIKE_FROM <= mib <= asked]
    alike = alike or [util for _, _, util in runs]
    return sum(alike) / len(alike) if alike else None


def demand(capacity: GpuCapacity, snapshot: Snapshot) -> Demand:
    utils = [
        job.util[capacity.card.index] if capacity.card.index in job.util else expected_util(job, snapshot)
        for job in capacity.jobs
    ]
    outside = sum(outsider.util for outsider in capacity.card.outsiders)
    return Demand(outside + sum(util or 0 for util in utils), certain=None not in utils)
