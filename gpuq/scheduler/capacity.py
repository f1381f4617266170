"""How much of the node and of each GPU is promised, and how much one round of planning has left."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from gpuq.scheduler.admission import gpu_quota, suits
from gpuq.scheduler.bookings import barring
from gpuq.scheduler.sizing import MARGIN, Need
from gpuq.scheduler.snapshot import Card, RunningJob, Snapshot, WaitingJob


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    used_mib: int  # by this queue's jobs
    promised_mib: int  # to this queue's jobs: for each, its reservation or its use if that is more
    outside_mib: int
    room_mib: int


def promised_mib(job: RunningJob, card: Card) -> int:
    """How much of the card the job has a right to, or uses if that is more."""
    used = job.used_mib.get(card.index, 0)
    if card.index not in job.gpus:
        return used
    if job.reserved_mib is None:
        return card.capacity_mib
    # An automatic job that has grown once, as for a validation, will do so again.
    grown = job.resources.auto_mem and (job.need_mib or 0) > job.reserved_mib
    grown_mib = min(card.capacity_mib, round((job.need_mib or 0) * (1 + MARGIN))) if grown else 0
    return max(job.reserved_mib, grown_mib, used - job.cache_mib.get(card.index, 0))


def held_mib(job: RunningJob, card: Card) -> int:
    """What it holds of the card now: all that it was promised, unless it is paused."""
    if job.pause and job.pause.held_mib and card.index in job.pause.held_mib:
        return max(job.pause.held_mib[card.index], job.used_mib.get(card.index, 0))
    return promised_mib(job, card)


def card_loads(snapshot: Snapshot) -> list[Load]:
    loads = []
    for card in snapshot.cards:
        used = promised = held = 0
        for job in snapshot.running:
            if card.index in job.gpus or card.index in job.used_mib:
                used += job.used_mib.get(card.index, 0)
                promised += promised_mib(job, card)
                held += held_mib(job, card)
        outside = sum([outsider.mib for outsider in card.outsiders])
        taken = (card.one_process and promised) or card.locked_by_outsider
        room = 0 if taken else max(0, card.capacity_mib - promised - outside)
        # A paused job's room stays promised to it, but is counted only once while another job is in it.
        promised = max(used, min(promised, max(held, card.capacity_mib - outside)))
        loads.append(Load(used_mib=used, promised_mib=promised, outside_mib=outside, room_mib=room))
    return loads


# A desktop redraws now and then, and is still idle.
IDLE_UTIL = 5
# Even the smallest job costs a worker and a CUDA context.
MAX_JOBS_A_CARD = 32


@dataclass(slots=True, kw_only=True)
class GpuCapacity:
    """The room that is left on one card in this round of planning."""

    card: Card
    room_mib: int
    outside_mib: int
    blocks_whole_jobs: bool  # outside processes use too much of it for a job that needs a whole card
    jobs: list[RunningJob]

    def fits(self, need: Need) -> bool:
        if need.mib is None:
            return not self.jobs and self.would_fit(need)
        return need.mib <= self.room_mib

    def would_fit(self, need: Need) -> bool:
        """Whether the need would fit if none of this queue's jobs were on the card."""
        if need.mib is None:
            return not self.blocks_whole_jobs and self.card.capacity_mib >= need.least_capacity_mib
        if self.card.locked_by_outsider:
            return False
        return need.mib <= self.card.capacity_mib - self.outside_mib


class NodeCapacity:
    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.capacities: dict[int, GpuCapacity] = {}  # the available cards only
        for card, load in zip(snapshot.cards, card_loads(snapshot), strict=True):
            if card.unavailable is None and card.capacity_mib:
                self.capacities[card.index] = GpuCapacity(
                    card=card,
                    room_mib=load.room_mib,
                    outside_mib=load.outside_mib,
                    blocks_whole_jobs=_blocks_whole_jobs(card, snapshot.rules.idle_outsider_percent),
                    jobs=[],
                )
        self.running: list[RunningJob] = []
        self.ram_mib = snapshot.ram_mib
        self.cpu_slots = snapshot.rules.cpu_jobs or snapshot.cores
        self.sweeps: Counter[int | None] = Counter()
        self.cards_of: defaultdict[str, set[int]] = defaultdict(set)
        for job in snapshot.running:
            self._count(job)

    def gpus_for(self, job: WaitingJob) -> Collection[GpuCapacity]:
        if job.resources.gpu_ids is None and job.resources.gpu_type is None and not self.snapshot.bookings:
            return self.capacities.values()
        booked = {index for booking in barring(job, self.snapshot, self.now) for index in booking.gpus}
        return [
            each for index, each in self.capacities.items() if index not in booked and suits(job.resources, each.card)
        ]

    def sweep_is_full(self, job: WaitingJob) -> bool:
        return job.max_running is not None and self.sweeps[job.sweep] >= job.max_running

    def new_cards_allowed(self, job: WaitingJob) -> float:
        """How many more cards the owner's quota lets their jobs be on."""
        if job.resources.preemptible:
            return math.inf
        quota = gpu_quota(job.user, job.groups, self.snapshot.rules)
        return max(0, quota - len(self.cards_of[job.user]) - self.snapshot.cards_elsewhere.get(job.user, 0))

    def quota_allows(self, job: WaitingJob, capacities: Collection[GpuCapacity]) -> bool:
        """Cards that the owner is on already cost no more quota."""
        short = job.resources.gpus - self.new_cards_allowed(job)
        return short <= 0 or short <= sum(capacity.card.index in self.cards_of[job.user] for capacity in capacities)

    def might_take_more(self) -> bool:
        """A quick test that saves most rounds: if it is false, no waiting job fits."""
        rooms = [capacity.room_mib if capacity.jobs else math.inf for capacity in self.capacities.values()]
        rooms.sort(reverse=True)
        return any(
            gpus <= len(rooms) and rooms[gpus - 1] >= max(1, mib) if gpus else self.cpu_slots > 0
            for gpus, mib in self.snapshot.backlog.least_sizes()
        )

    def start(self, job: WaitingJob, gpus: tuple[int, ...], mib: int | None, short: bool = False) -> None:
        for index in gpus:
            capacity = self.capacities[index]
            capacity.room_mib = 0 if mib is None or capacity.card.one_process else max(0, capacity.room_mib - mib)
        self._count(as_running(job, gpus, mib, self.now, short))

    def _count(self, job: RunningJob) -> None:
        self.running.append(job)
        self.ram_mib -= ram_held_mib(job)
        self.cpu_slots -= not job.gpus
        self.sweeps[job.sweep] += 1
        if not job.resources.preemptible:
            self.cards_of[job.user].update(job.gpus)
        for index, capacity in self.capacities.items():
            if index in job.gpus or job.used_mib.get(index):
                capacity.jobs.append(job)
                if len(capacity.jobs) >= MAX_JOBS_A_CARD:
                    capacity.room_mib = 0


def as_running(job: WaitingJob, gpus: tuple[int, ...], mib: int | None, now: float, short: bool = False) -> RunningJob:
    return RunningJob(
        id=job.id,
        user=job.user,
        groups=job.groups,
        resources=job.resources,
        signature=job.signature,
        started_at=now,
        gpus=gpus,
        reserved_mib=mib,
        sweep=job.sweep,
        short=short,
    )


def ram_held_mib(job: RunningJob) -> int:
    return max(job.resources.ram_mib or 0, job.ram_mib)


def _blocks_whole_jobs(card: Card, idle_percent: int) -> bool:
    if not card.outsiders:
        return False
    return (
        card.locked_by_outsider
        or sum(outsider.util for outsider in card.outsiders) > IDLE_UTIL
        or sum(outsider.mib for outsider in card.outsiders) * 100 >= card.capacity_mib * idle_percent
    )
