"""Room set aside for a job that smaller ones would otherwise pass for ever."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gpuq.policy.admission import time_limit
from gpuq.policy.box import Box, Slot
from gpuq.policy.room import held_mib
from gpuq.policy.sizing import Need
from gpuq.policy.snapshot import Running, Snapshot, Waiting


@dataclass(frozen=True, slots=True, kw_only=True)
class Keep:
    job: Waiting
    gpus: tuple[int, ...]
    until: float  # a job that ends by then delays nothing


def expected_seconds(job: Waiting | Running, snapshot: Snapshot) -> float:
    limit = time_limit(job.resources, job.user, (), snapshot.rules) or math.inf
    return min(limit, snapshot.experience.seconds(job.kin) or math.inf)


def expected_end(job: Running, snapshot: Snapshot, now: float) -> float:
    end = job.started_at + expected_seconds(job, snapshot)
    return end if end >= now else math.inf


def free_at(slot: Slot, need: Need, snapshot: Snapshot, now: float) -> float:
    """When the card will fit the need, if nothing more starts on it."""
    if slot.fits(need):
        return now
    room = slot.card.capacity_mib - slot.outside_mib
    for job in sorted(slot.jobs, key=lambda job: -expected_end(job, snapshot, now)):
        room -= held_mib(job, slot.card)
        if need.mib is None or slot.card.one_process or room < need.mib:
            return expected_end(job, snapshot, now)
    return now


def keep_for(job: Waiting, need: Need, box: Box, now: float) -> Keep | None:
    """None if waiting for this queue's jobs to end would not help."""
    slots = [slot for slot in box.slots_for(job) if slot.would_fit(need)]
    if len(slots) < job.resources.gpus or (job.resources.ram_mib or 0) > box.snapshot.ram_mib:
        return None
    soonest = sorted(
        (free_at(slot, need, box.snapshot, now), -slot.room_mib, slot.card.index) for slot in slots
    )
    chosen = soonest[: job.resources.gpus]
    until = max((at for at, _, _ in chosen if at < math.inf), default=now)
    return Keep(job=job, gpus=tuple(sorted(index for _, _, index in chosen)), until=until)
