"""A working tally of the machine, which one round of planning fills."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from gpuq.scheduler.admission import gpu_quota, suits
from gpuq.scheduler.room import card_loads
from gpuq.scheduler.sizing import Need
from gpuq.scheduler.snapshot import Card, Running, Snapshot, Waiting

# A desktop redraws now and then, and is still idle.
IDLE_UTIL = 5
# However little they ask for: each has a worker and a CUDA context.
MAX_JOBS_A_CARD = 32


@dataclass(slots=True, kw_only=True)
class Slot:
    """One card's tally."""

    card: Card
    room_mib: int
    outside_mib: int
    shut_to_whole: bool  # by outsiders
    jobs: list[Running]

    def fits(self, need: Need) -> bool:
        if need.mib is None:
            return not self.jobs and self.would_fit(need)
        return need.mib <= self.room_mib

    def would_fit(self, need: Need) -> bool:
        """Once this queue's jobs had left."""
        if need.mib is None:
            return not self.shut_to_whole and self.card.capacity_mib >= need.least_capacity_mib
        if self.card.locked_by_outsider:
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
                )
        self.running: list[Running] = []
        self.ram_mib = snapshot.ram_mib
        self.cpu_places = snapshot.rules.cpu_jobs or snapshot.cores
        self.sweeps: Counter[int | None] = Counter()
        self.cards_of: defaultdict[str, set[int]] = defaultdict(set)
        for job in snapshot.running:
            self._count(job)

    def slots_for(self, job: Waiting) -> Collection[Slot]:
        if job.resources.gpu_ids is None and job.resources.gpu_type is None:
            return self.slots.values()
        return [slot for slot in self.slots.values() if suits(job.resources, slot.card)]

    def sweep_is_full(self, job: Waiting) -> bool:
        return job.max_running is not None and self.sweeps[job.sweep] >= job.max_running

    def new_cards_allowed(self, job: Waiting) -> float:
        """How many more cards the owner's quota lets their jobs be on."""
        quota = gpu_quota(job.user, job.groups, self.snapshot.rules)
        return max(0, quota - len(self.cards_of[job.user]) - self.snapshot.cards_elsewhere.get(job.user, 0))

    def quota_allows(self, job: Waiting, slots: Collection[Slot]) -> bool:
        """Cards that the owner is on already cost no more quota."""
        short = job.resources.gpus - self.new_cards_allowed(job)
        return short <= 0 or short <= sum(slot.card.index in self.cards_of[job.user] for slot in slots)

    def might_take_more(self) -> bool:
        """False only if no waiting job fits. It is the usual answer, and costs far less than a round."""
        rooms = [slot.room_mib if slot.jobs else math.inf for slot in self.slots.values()]
        rooms.sort(reverse=True)
        return any(
            gpus <= len(rooms) and rooms[gpus - 1] >= max(1, mib) if gpus else self.cpu_places > 0
            for gpus, mib in self.snapshot.backlog.least_sizes()
        )

    def start(self, job: Waiting, gpus: tuple[int, ...], mib: int | None, now: float) -> None:
        for index in gpus:
            slot = self.slots[index]
            slot.room_mib = 0 if mib is None or slot.card.one_process else slot.room_mib - mib
        self._count(as_running(job, gpus, mib, now))

    def _count(self, job: Running) -> None:
        self.running.append(job)
        self.ram_mib -= ram_held_mib(job)
        self.cpu_places -= not job.gpus
        self.sweeps[job.sweep] += 1
        self.cards_of[job.user].update(job.gpus)
        for index, slot in self.slots.items():
            if index in job.gpus or job.used_mib.get(index):
                slot.jobs.append(job)
                if len(slot.jobs) >= MAX_JOBS_A_CARD:
                    slot.room_mib = 0


def as_running(job: Waiting, gpus: tuple[int, ...], mib: int | None, now: float) -> Running:
    return Running(
        id=job.id,
        user=job.user,
        groups=job.groups,
        resources=job.resources,
        kin=job.kin,
        started_at=now,
        gpus=gpus,
        reserved_mib=mib,
        sweep=job.sweep,
    )


def ram_held_mib(job: Running) -> int:
    return max(job.resources.ram_mib or 0, job.ram_mib)


def _shut_to_whole(card: Card, idle_percent: int) -> bool:
    if not card.outsiders:
        return False
    return (
        card.locked_by_outsider
        or sum(outsider.util for outsider in card.outsiders) > IDLE_UTIL
        or sum(outsider.mib for outsider in card.outsiders) * 100 >= card.capacity_mib * idle_percent
    )
