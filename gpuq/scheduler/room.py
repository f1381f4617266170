"""How much of each card is spoken for."""

from __future__ import annotations

from dataclasses import dataclass

from gpuq.scheduler.snapshot import Card, RunningJob, Snapshot

# An automatic job on whole cards is uncapped, so it keeps half as much again as its steady peak.
WARM_MARGIN = 1.5


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    index: int
    used_mib: int  # by this queue's jobs
    promised_mib: int  # to this queue's jobs: for each, its reservation or its use if that is more
    outside_mib: int
    room_mib: int
    util: float  # as measured, outsiders included


def held_mib(job: RunningJob, card: Card) -> int:
    """How much of the card nobody else may be promised while the job runs."""
    used = job.used_mib.get(card.index, 0)
    if card.index not in job.gpus:
        return used
    if job.reserved_mib is not None:
        return max(job.reserved_mib, used)
    if job.resources.auto_mem and job.warm_peak_mib:
        return min(card.capacity_mib, round(max(job.warm_peak_mib, used) * WARM_MARGIN))
    return card.capacity_mib


def card_loads(snapshot: Snapshot) -> list[Load]:
    loads = []
    for card in snapshot.cards:
        used = promised = outside = 0
        util = 0.0
        for job in snapshot.running:
            if card.index in job.gpus or card.index in job.used_mib:
                used += job.used_mib.get(card.index, 0)
                promised += held_mib(job, card)
                util += job.util.get(card.index, 0)
        for outsider in card.outsiders:
            outside += outsider.mib
            util += outsider.util
        taken = (card.one_process and promised) or card.locked_by_outsider
        loads.append(
            Load(
                index=card.index,
                used_mib=used,
                promised_mib=promised,
                outside_mib=outside,
                room_mib=0 if taken else max(0, card.capacity_mib - promised - outside),
                util=min(100, util),
            )
        )
    return loads
