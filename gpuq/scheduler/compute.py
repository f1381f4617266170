"""How much of a card's time jobs want, measured where they run and remembered where they do not yet."""

from __future__ import annotations

from typing import NamedTuple

from gpuq.scheduler.capacity import Slot
from gpuq.scheduler.snapshot import Running, Snapshot, Waiting

# A run says how busy another will be only if it used about as much memory as that one asks for.
ALIKE_FROM = 0.7


class Demand(NamedTuple):
    """How much of a card's time is wanted, counting jobs that are still starting up."""

    percent: float
    certain: bool  # or else it leaves out a job of which nothing is known


def expected_util(job: Waiting | Running, snapshot: Snapshot) -> float | None:
    kin = job.kin
    runs = snapshot.experience.program(kin).utils + [
        (other.kin.words, max(other.used_mib.values(), default=None), max(other.util.values()))
        for other in snapshot.running
        if other.kin.program == kin.program and other.util and other.user == job.user
    ]
    alike = [util for words, _, util in runs if words == kin.words]
    if not alike and (asked := job.resources.mem_mib):
        alike = [util for _, mib, util in runs if mib and asked * ALIKE_FROM <= mib <= asked]
    alike = alike or [util for _, _, util in runs]
    return sum(alike) / len(alike) if alike else None


def demand(slot: Slot, snapshot: Snapshot) -> Demand:
    utils = [
        job.util[slot.card.index] if slot.card.index in job.util else expected_util(job, snapshot) for job in slot.jobs
    ]
    outside = sum(outsider.util for outsider in slot.card.outsiders)
    return Demand(outside + sum(util or 0 for util in utils), certain=None not in utils)
