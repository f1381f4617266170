"""A working tally of the machine, which one round of planning fills."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from gpuq.policy.admission import suits
from gpuq.policy.room import card_loads
from gpuq.policy.sizing import Need
from gpuq.policy.snapshot import Card, Running, Snapshot, Waiting

# A desktop redraws now and then, and is still idle.
IDLE_UTIL = 5
# Taken for a job that has not reached its card yet and whose program is new.
UNKNOWN_UTIL = 40


@dataclass(slots=True, kw_only=True)
class Slot:
    """One card's tally."""

    card: Card
    room_mib: int
    outside_mib: int
    shut_to_whole: bool  # by outsiders
    jobs: list[Running]
    util: float = 0

    def fits(self, need: Need) -> bool:
        if need.mib is None:
            return not self.jobs and self.would_fit(need)
        return need.mib <= self.room_mib

    def would_fit(self, need: Need) -> bool:
        """Once this queue's jobs had left."""
        if need.mib is None:
            return not self.shut_to_whole and self.card.capacity_mib >= need.least_capacity_mib
        if self.card.one_process and self.card.outsiders:
            return False
        return need.mib <= self.card.capacity_mib - self.outside_mib


class Box:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.slots: dict[int, Slot] = {}  # the available cards only
        for card, load in zip(snapshot.cards, card_loads(snapshot), strict=True):
            if card.unavailable is None and card.capacity_mib:
                self.slots[card.index] = Slot(
                    card=card,
                    room_mib=load.room_mib,
                    outside_mib=load.outside_mib,
                    shut_to_whole=_shut_to_whole(card, snapshot.rules.idle_outsider_percent),
                    jobs=[],
                    util=sum(outsider.util for outsider in card.outsiders),
                )
        self.running: list[Running] = []
        self.ram_mib = snapshot.ram_mib
        self.cpu_places = snapshot.rules.cpu_jobs or snapshot.cores
        self.sweeps: Counter[int | None] = Counter()
        self.cards_of: defaultdict[str, set[int]] = defaultdict(set)
        for job in snapshot.running:
            self._count(job)

    def slots_for(self, job: Waiting) -> list[Slot]:
        return [slot for slot in self.slots.values() if suits(job.resources, slot.card)]

    def start(self, job: Waiting, gpus: tuple[int, ...], mib: int | None, now: float) -> None:
        for index in gpus:
            slot = self.slots[index]
            slot.room_mib = 0 if mib is None or slot.card.one_process else slot.room_mib - mib
        self._count(
            Running(
                id=job.id,
                user=job.user,
                resources=job.resources,
                kin=job.kin,
                started_at=now,
                gpus=gpus,
                reserved_mib=mib,
                sweep=job.sweep,
            )
        )

    def _count(self, job: Running) -> None:
        self.running.append(job)
        self.ram_mib -= ram_held_mib(job)
        self.cpu_places -= not job.gpus
        self.sweeps[job.sweep] += 1
        self.cards_of[job.user].update(job.gpus)
        for index, slot in self.slots.items():
            if index in job.gpus or job.used_mib.get(index):
                slot.jobs.append(job)
                util = job.util.get(index)
                if util is None:
                    util = self.snapshot.experience.util(job.kin)
                slot.util += UNKNOWN_UTIL if util is None else util


def ram_held_mib(job: Running) -> int:
    return max(job.resources.ram_mib or 0, job.ram_mib)


def _shut_to_whole(card: Card, idle_percent: int) -> bool:
    if not card.outsiders:
        return False
    return (
        card.one_process
        or sum(outsider.util for outsider in card.outsiders) > IDLE_UTIL
        or sum(outsider.mib for outsider in card.outsiders) * 100 >= card.capacity_mib * idle_percent
    )
