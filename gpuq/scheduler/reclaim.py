"""Takes room back for a waiting job, by preempting jobs that allow it and by pausing long jobs for a short one.

A paused job keeps its promise. Only short jobs may use its room, so the room is sure to come back soon.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from gpuq.scheduler.bookings import booked_now
from gpuq.scheduler.capacity import MAX_JOBS_A_CARD, GpuCapacity, NodeCapacity, held_mib, promised_mib, ram_held_mib
from gpuq.scheduler.fairshare import has_short_allowance, standings
from gpuq.scheduler.order import Candidate
from gpuq.scheduler.predictions import age_s, is_still_short, limit_s
from gpuq.scheduler.sizing import Need
from gpuq.scheduler.snapshot import Card, RunningJob, Snapshot

# A short job that asks for a whole card takes one of which paused jobs hold at most this much.
WHOLE_BESIDE = 0.25
# A preemption loses the work since a checkpoint, and a pause loses none.
PREEMPTION_COST = 1.5


def can_reclaim(snapshot: Snapshot) -> bool:
    return any(job.resources.preemptible or job.pause or job.resting_mib is not None for job in snapshot.running)


class Reclaimer:
    """What one waiting job could take back. `ordered` are the running jobs that this round has told to give way."""

    def __init__(self, candidate: Candidate, need: Need, node: NodeCapacity, ordered: Collection[int]) -> None:
        self._candidate, self._job, self._need = candidate, candidate.job, need
        self._node, self._ordered = node, ordered
        self._leaving = {job.id: job for job in node.snapshot.running if job.resources.preemptible}
        self._pausing = {job.id: job for job in node.snapshot.running if candidate.short and not self.why_not(job)}

    def __bool__(self) -> bool:
        return bool(self._leaving or self._pausing)

    def why_not(self, other: RunningJob) -> str | None:
        """Why a running job does not pause for this short one, in words that follow its name."""
        job, snapshot, now = self._job, self._node.snapshot, self._node.now
        rules = snapshot.rules
        if other.resources.preemptible or other.stopping:
            return "can be preempted" if other.resources.preemptible else "is stopping"
        if other.pause and not other.pause.for_job:
            by_hand = other.pause.for_job is None and other.pause.held_mib is not None
            return None if by_hand else "is being paused or released by hand"
        if not rules.pause_percent or (other.resting_mib is None and not other.pause):
            return "has --no-pause" if other.resources.no_pause else "cannot pause now"
        allowed_s = rules.short_s + age_s(other, now) * rules.pause_percent / 100
        if other.paused_s - other.paused_by_hand_s + min(limit_s(job, snapshot), rules.short_s) > allowed_s:
            return "may not be paused for that much longer"
        if not other.pause and (is_still_short(other, snapshot, now) or self._may_be_guest(other)):
            return "is short too"
        if other.user == job.user:
            return None
        if booked_now(other.user, snapshot, now).intersection(other.gpus):
            return "is on a card that its owner has booked"
        if has_short_allowance(job.user, snapshot) or self._standings[job.user] < self._standings[other.user]:
            return None
        return f"does not pause, as {job.user}'s short jobs have had their share"

    def _may_be_guest(self, other: RunningJob) -> bool:
        """A job in a paused job's room has none of its own to go on in."""
        running = self._node.snapshot.running
        return any(_came_in_pause(other, host) and set(host.gpus).intersection(other.gpus) for host in running)

    @cached_property
    def _standings(self) -> dict[str, float]:
        return standings(self._node.snapshot)

    @property
    def ram_mib(self) -> int:
        return sum(map(ram_held_mib, self._leaving.values()))

    @property
    def cpu_slots(self) -> int:
        return sum(not job.gpus for job in self._leaving.values())

    def room_now(self, capacity: GpuCapacity) -> float:
        """The card's room, with what paused jobs have been seen to give back."""
        stopped = [job.id for job in self._pausing.values() if job.pause and job.pause.held_mib is not None]
        return self._room(capacity, stopped)

    def most_room(self, capacity: GpuCapacity) -> float:
        """The card's room if all gave way that can."""
        return self._room(capacity, self._leaving.keys() | self._pausing.keys())

    def fits_now(self, capacity: GpuCapacity) -> bool:
        return capacity.fits(self._need) or self._is_enough(capacity, self.room_now(capacity))

    def could_fit(self, capacity: GpuCapacity) -> bool:
        return capacity.fits(self._need) or self._is_enough(capacity, self.most_room(capacity))

    def _fits_without(self, capacity: GpuCapacity, yielding: Collection[int]) -> bool:
        return capacity.fits(self._need) or self._is_enough(capacity, self._room(capacity, yielding))

    def _is_enough(self, capacity: GpuCapacity, room_mib: float) -> bool:
        # A job that gpuq had to restart may have failed for want of the whole card.
        beside = 0 if self._job.restarts else WHOLE_BESIDE
        whole_mib = capacity.card.capacity_mib * (1 - beside) - capacity.outside_mib
        return capacity.would_fit(self._need) and room_mib >= (self._need.mib or whole_mib)

    def _room(self, capacity: GpuCapacity, yielding: Collection[int]) -> float:
        card = capacity.card
        staying = [job for job in capacity.jobs if not (job.id in yielding and job.id in self._leaving)]
        if len(staying) >= (1 if card.one_process else MAX_JOBS_A_CARD):
            return 0
        if self._need.mib is None and any(job.id not in yielding for job in staying):
            return 0
        held = [resting_mib(job, card) if job.id in yielding else promised_mib(job, card) for job in staying]
        return card.capacity_mib - capacity.outside_mib - sum(held)

    def _cost(self, job: RunningJob) -> float:
        if job.stopping or job.pause or job.id in self._ordered:
            return 0
        return len(job.gpus) * (PREEMPTION_COST if job.id in self._leaving else 1) + 1

    def choose(self, capacities: Sequence[GpuCapacity]) -> tuple[list[GpuCapacity], list[RunningJob]]:
        """The cards, among those that could fit, on which the fewest jobs must give way; and those jobs."""
        job, node = self._job, self._node
        chosen: list[GpuCapacity] = []
        victims: dict[int, RunningJob] = {}
        own, new_cards = node.cards_of[job.user], node.new_cards_allowed(job)
        for _ in range(job.resources.gpus):
            options = [
                (capacity, self._fewest(capacity, victims))
                for capacity in capacities
                if all(capacity is not other for other in chosen) and (new_cards or capacity.card.index in own)
            ]
            capacity, more = min(options, key=lambda option: (sum(map(self._cost, option[1])), -option[0].room_mib))
            chosen.append(capacity)
            new_cards -= capacity.card.index not in own
            victims |= {victim.id: victim for victim in more}
        for other in sorted(self._leaving.values(), key=lambda other: (self._cost(other), -other.started_at)):
            gone = [victim for victim in victims.values() if victim.id in self._leaving]
            lacks_ram = (job.resources.ram_mib or -math.inf) > node.ram_mib + sum(map(ram_held_mib, gone))
            lacks_cpu = not job.resources.gpus and node.cpu_slots + sum(not victim.gpus for victim in gone) <= 0
            if (lacks_ram and ram_held_mib(other)) or (lacks_cpu and not other.gpus):
                victims[other.id] = other
        return chosen, list(victims.values())

    def _fewest(self, capacity: GpuCapacity, already: Collection[int]) -> list[RunningJob]:
        """Spares each job that need not give way, the dearest and then the smallest first."""
        victims = [
            job
            for job in capacity.jobs
            if job.id not in already and (job.id in self._leaving or job.id in self._pausing)
        ]
        for job in sorted(
            victims, key=lambda job: (-self._cost(job), promised_mib(job, capacity.card), job.started_at)
        ):
            rest = [other for other in victims if other is not job]
            if self._fits_without(capacity, {*already, *(other.id for other in rest)}):
                victims = rest
        return victims


def resting_mib(job: RunningJob, card: Card) -> int:
    if (job.pause and job.pause.held_mib is not None) or job.resting_mib is None:
        return held_mib(job, card)
    return min(job.resting_mib, promised_mib(job, card))


def _came_in_pause(job: RunningJob, paused: RunningJob) -> bool:
    """Only such a job can be in the paused job's room."""
    return job.short and job.id != paused.id and paused.pause is not None and job.started_at >= paused.pause.began_at


def resumable(node: NodeCapacity, needed: Collection[int]) -> Iterator[int]:
    """The paused jobs whose room is back, but for those that a waiting job is about to use."""
    awake: set[int] = set()

    def has_room(job: RunningJob, card: Card) -> bool:
        others = [other for other in node.running if other.id != job.id]
        guests = [other for other in others if _came_in_pause(other, job) and card.index in other.gpus]
        # It must not go on in the room of a job that paused after those guests came, and so hand them over to it.
        lenders = {other.id for other in others if all(_came_in_pause(guest, other) for guest in guests)} - awake
        taken = [held_mib(other, card) if other.id in lenders else promised_mib(other, card) for other in others]
        wanted_mib = promised_mib(job, card)
        if not guests:
            if job.pause and job.pause.held_mib is None:
                return True  # it has given nothing back yet
            # Then what is missing went to an outsider, who may never leave. The job can do with what it has needed.
            needed_mib = max(job.reserved_mib or wanted_mib, job.need_mib or 0)
            wanted_mib = min(wanted_mib, needed_mib, job.peak_mib or wanted_mib)
            # Its old neighbours may never leave either, so what they claim beyond their reservations must not count.
            taken = [min(mib, other.reserved_mib or mib) for mib, other in zip(taken, others, strict=True)]
        elif job.reserved_mib is None:
            return False
        taken_mib, outside_mib = sum(taken), sum(outsider.mib for outsider in card.outsiders)
        return taken_mib + outside_mib + wanted_mib <= card.capacity_mib or not (taken_mib or outside_mib)

    for job in node.snapshot.running:
        if job.pause and job.pause.for_job is not None and job.id not in needed:
            cards = [card for card in node.snapshot.cards if card.index in job.gpus]
            # A daemon that starts while the driver is broken knows no cards, and cannot tell how much is lent.
            unread = set(job.gpus).difference(card.index for card in cards)
            lent = any(_came_in_pause(other, job) and unread.intersection(other.gpus) for other in node.running)
            if not lent and all(has_room(job, card) for card in cards):
                awake.add(job.id)
                yield job.id


def outstaying(node: NodeCapacity, paused: Collection[RunningJob]) -> Iterator[tuple[RunningJob, RunningJob]]:
    """Each job that was wrongly taken to be short, with the paused job that cannot go on while it stays."""
    snapshot, short_s = node.snapshot, node.snapshot.rules.short_s
    for card in snapshot.cards:
        hosts = [job for job in paused if card.index in job.gpus]
        if not hosts:
            continue
        here = [job for job in snapshot.running if card.index in job.gpus and not job.stopping]
        # The other short jobs will leave by themselves, and only the latest to come can be in a paused job's room.
        late = [
            job
            for job in here
            if job.short and not job.pause and node.now - job.started_at > short_s < limit_s(job, snapshot)
        ]
        staying = [job for job in here if job.pause or not job.short] + late
        excess_mib = sum(promised_mib(job, card) for job in staying) - card.capacity_mib
        for job in sorted(late, key=lambda job: -job.started_at):
            if excess_mib > 0 and (host := next((each for each in hosts if _came_in_pause(job, each)), None)):
                excess_mib -= promised_mib(job, card)
                yield job, host
