"""Which waiting jobs start now and where, and which running jobs give way."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from gpuq.scheduler.backfill import BackfillReservation, worth_reserving_for
from gpuq.scheduler.capacity import GpuCapacity, NodeCapacity
from gpuq.scheduler.order import Candidate, LineKey, Order, candidate_for, line_of
from gpuq.scheduler.placement import Placement
from gpuq.scheduler.predictions import will_pause
from gpuq.scheduler.reclaim import Reclaimer, can_reclaim, outstaying, resumable
from gpuq.scheduler.sizing import Need, need_of, smaller_size
from gpuq.scheduler.snapshot import Plan, RunningJob, Snapshot, Start, WaitingJob
from gpuq.text import name_gpus
from gpuq.units import format_duration, format_size


class Shortage(Enum):
    SWEEP = auto()
    QUOTA = auto()
    RAM = auto()
    CPU = auto()
    ROOM = auto()


class Obstacle(NamedTuple):
    shortage: Shortage
    reservation: BackfillReservation | None = None  # set if there is enough, but it is reserved for another job


_SWEEP, _QUOTA, _RAM, _CPU, _ROOM = map(Obstacle, Shortage)


def plan(snapshot: Snapshot, now: float, gone: Collection[int] = ()) -> Plan:
    """`gone` are jobs in the backlog to treat as already started, when start times are estimated."""
    sizes = {job.id: mib for job in snapshot.running if (mib := smaller_size(job, snapshot))}
    if sizes:
        running = [replace(job, reserved_mib=sizes[job.id]) if job.id in sizes else job for job in snapshot.running]
        snapshot = replace(snapshot, running=running)
    paused = [job for job in snapshot.running if job.pause and job.pause.for_job is not None]
    may_start = bool(snapshot.backlog) and not snapshot.paused
    if not (may_start or paused):
        return Plan(sizes=sizes)
    state = Round(snapshot, now)
    found, decisions = state.plan, state.starts(gone)
    while may_start and (state.reclaims or state.node.might_take_more()) and (start := next(decisions, None)):
        found.starts.append(start)
    found.sizes, found.resumes = sizes, list(resumable(state.node, state.giving_way))
    for job, host in outstaying(state.node, [job for job in paused if job.id not in found.resumes]):
        found.preemptions[job.id] = (
            f"earlier runs made it look short, but after {format_duration(snapshot.rules.short_s)} "
            f"job {host.id} needed its room back"
        )
    return found


def finished_round(snapshot: Snapshot, now: float) -> Round:
    """A round in which every waiting job has had its turn, for questions about what is left."""
    state = Round(snapshot, now)
    state.plan.starts = list(state.starts())
    return state


class Round:
    """One pass over the waiting jobs, in fair-share order."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.node = NodeCapacity(snapshot, now)
        self.plan = Plan()
        self.reclaims = can_reclaim(snapshot)
        self.giving_way: set[int] = set()  # running jobs whose room a waiting job is to get
        self.awaited: dict[int, list[RunningJob]] = {}  # by waiting job: those that give way to it
        self._blocked: list[tuple[Candidate, Need, bool]] = []  # not yet considered for a reservation
        self._reservations: list[BackfillReservation] = []
        self._unforeseen: list[BackfillReservation] = []
        self._reserved_lines: set[LineKey] = set()  # only the first blocked job of a line gets a reservation
        self._reserves_cards = False

    def starts(self, gone: Collection[int] = ()) -> Iterator[Start]:
        order = Order(self.snapshot, self.now, gone)
        for candidate in order:
            need = need_of(candidate.job, self.snapshot)
            found = self.open_gpus(candidate.job, need, candidate.duration.seconds)
            start = None
            if not isinstance(found, Obstacle):
                start = self._start(candidate, need, found, order.waiting.values())
            elif taken := self.reclaim(candidate, need):
                start = self._take(candidate, need, *taken)
            elif found is not _SWEEP and found.reservation is None and not candidate.preemptible:
                self._blocked.append((candidate, need, found is _QUOTA))
            if start:
                sizes = (self.node.capacities[index].card.capacity_mib for index in start.gpus)
                order.note_start(candidate.job, sum((start.reserved_mib or size) / size for size in sizes))
                yield start

    def try_last(self, job: WaitingJob) -> Start | None:
        """Where a job that is not in the backlog would start, with nobody giving way."""
        candidate, need = candidate_for(job, self.snapshot), need_of(job, self.snapshot)
        found = self.open_gpus(job, need, candidate.duration.seconds)
        return None if isinstance(found, Obstacle) else self._start(candidate, need, found, ())

    def reclaim(self, candidate: Candidate, need: Need) -> tuple[Reclaimer, list[GpuCapacity]] | None:
        """The cards that a job which does not fit could have, if others gave way."""
        if not self.reclaims or candidate.preemptible:
            return None
        if not (reclaimer := Reclaimer(candidate, need, self.node, self.giving_way)):
            return None
        found = self.open_gpus(candidate.job, need, candidate.duration.seconds, reclaimer)
        return None if isinstance(found, Obstacle) else (reclaimer, found)

    def _take(
        self, candidate: Candidate, need: Need, reclaimer: Reclaimer, open_gpus: list[GpuCapacity]
    ) -> Start | None:
        """Starts the job if the room is there already. Otherwise orders it freed, and keeps it from later jobs."""
        job = candidate.job
        capacities, victims = reclaimer.choose(open_gpus)
        gpus = tuple(sorted(capacity.card.index for capacity in capacities))
        self.giving_way.update(victim.id for victim in victims)
        leaving = [victim for victim in victims if victim.resources.preemptible]
        if not leaving and all(map(reclaimer.fits_now, capacities)):
            mib = need.mib and int(max(need.mib, min(need.most_mib, *map(reclaimer.room_now, capacities))))
            why = f"job {', '.join(str(victim.id) for victim in victims)} paused for it"
            return self._record(candidate, need, capacities, mib, why)
        self.awaited[job.id] = victims
        for victim in victims:
            if victim in leaving and not victim.stopping:
                self.plan.preemptions.setdefault(victim.id, f"{job.user}'s job {job.id} needed its room")
            elif victim not in leaving and not victim.pause:
                self.plan.pauses.setdefault(victim.id, job.id)
        self.node.start(job, gpus, need.mib)
        return None

    def open_gpus(
        self, job: WaitingJob, need: Need, seconds: float, reclaimer: Reclaimer | None = None
    ) -> list[GpuCapacity] | Obstacle:
        """The cards that the job may choose from if it runs for `seconds`, or why it cannot start."""
        node, wanted = self.node, job.resources.gpus
        fits: Callable[[GpuCapacity], bool] = reclaimer.could_fit if reclaimer else lambda capacity: capacity.fits(need)
        if node.sweep_is_full(job):
            return _SWEEP
        capacities = [capacity for capacity in node.gpus_for(job) if fits(capacity)] if wanted else []
        if not node.quota_allows(job, capacities):
            return _QUOTA
        if len(capacities) < wanted:
            return _ROOM
        if job.resources.ram_mib and job.resources.ram_mib > node.ram_mib + (reclaimer.ram_mib if reclaimer else 0):
            return _RAM
        if not wanted and node.cpu_slots + (reclaimer.cpu_slots if reclaimer else 0) <= 0:
            return _CPU
        for reservation in self._binding(job, seconds):
            capacities = [capacity for capacity in capacities if reservation.allows_card(capacity, need)]
            if len(capacities) < wanted or not node.quota_allows(job, capacities):
                return Obstacle(Shortage.ROOM, reservation)
            if not reservation.allows_ram(job):
                return Obstacle(Shortage.RAM, reservation)
            if not reservation.allows_quota(job):
                return Obstacle(Shortage.QUOTA, reservation)
        return capacities

    @property
    def reservations(self) -> list[BackfillReservation]:
        self._reserve_for_blocked()
        return self._reservations

    @property
    def unforeseen(self) -> list[BackfillReservation]:
        """The reservations that are not kept, since a job with no end in sight is in the way."""
        self._reserve_for_blocked()
        return self._unforeseen

    def _reserve_for_blocked(self) -> None:
        """This is done only when asked for, since on a full machine no later job could start anyway."""
        for blocked in self._blocked:
            self._reserve(*blocked)
        self._blocked.clear()

    def _binding(self, job: WaitingJob, seconds: float) -> list[BackfillReservation]:
        """The reservations whose jobs this one could delay."""
        if job.resources.preemptible:
            return []
        binding = [each for each in self.reservations if seconds >= each.window_s and each.job.id != job.id]
        return [each for each in binding if not (each.can_pause_others and will_pause(job, self.snapshot))]

    def _reserve(self, candidate: Candidate, need: Need, at_quota: bool) -> None:
        job = candidate.job
        on_gpus = job.resources.gpus > 0
        if line_of(job) in self._reserved_lines or not (on_gpus or job.resources.ram_mib):
            return
        # Reserved cards stand idle, so a second job gets a reservation only when it is overdue.
        second = on_gpus and not at_quota and self._reserves_cards
        if (not second or candidate.overdue(self.now)) and worth_reserving_for(job, need, self.node):
            reservation = BackfillReservation(candidate, need, self.node, self.now, at_quota)
            if reservation.endless:
                self._unforeseen.append(reservation)
                return
            self._reserved_lines.add(line_of(job))
            self._reserves_cards |= on_gpus and not at_quota
            self._reservations.append(reservation)

    def _start(
        self, candidate: Candidate, need: Need, open_gpus: list[GpuCapacity], waiting: Collection[WaitingJob]
    ) -> Start:
        job = candidate.job
        if need.most_mib == math.inf:
            whole = Need(None, least_capacity_mib=need.mib or 1, why=need.why)
            if not isinstance(empty := self.open_gpus(job, whole, candidate.duration.seconds), Obstacle):
                need, open_gpus = whole, empty
        placement = Placement(job, need, open_gpus, self.node, waiting)
        why = self._why(candidate, need, placement, open_gpus) if job.resources.gpus else "it needs no GPU"
        mib = need.mib
        if mib and need.most_mib > mib:
            chosen = {capacity.card.index: capacity.room_mib for capacity in placement.capacities}
            kept = [item for each in self._binding(job, candidate.duration.seconds) for item in each.cards.items()]
            spares = [vacancy.spare_mib for index, vacancy in kept if index in chosen]
            mib = int(min(need.most_mib, *chosen.values(), *spares))
        return self._record(candidate, need, placement.capacities, mib, why)

    def _record(
        self, candidate: Candidate, need: Need, capacities: list[GpuCapacity], mib: int | None, why: str
    ) -> Start:
        job, gpus = candidate.job, tuple(sorted(capacity.card.index for capacity in capacities))
        for reservation in self._binding(job, candidate.duration.seconds):
            reservation.use_spare(job, gpus, mib)
        self.node.start(job, gpus, mib, short=candidate.short)
        if need.why:
            why += f"; given {format_size(mib) if mib else 'whole GPUs'} because {need.why}"
        return Start(job=job.id, gpus=gpus, reserved_mib=mib, why=why, short=candidate.short)

    def _why(self, candidate: Candidate, need: Need, placement: Placement, open_gpus: list[GpuCapacity]) -> str:
        chosen = {capacity.card.index for capacity in placement.capacities}
        least_mib = min(capacity.room_mib for capacity in placement.capacities)
        passed: dict[str, list[int]] = {}
        for capacity in self.node.gpus_for(candidate.job):
            if capacity.room_mib > least_mib and capacity.card.index not in chosen and capacity.fits(need):
                if any(capacity is other for other in open_gpus):
                    cause = placement.why_not(capacity)
                else:
                    reservation = next(each for each in self.reservations if not each.allows_card(capacity, need))
                    cause = f"was kept for job {reservation.job.id}"
                passed.setdefault(cause, []).append(capacity.card.index)
        clauses = [
            f"{name_gpus(gpus)} had more room but {cause.replace('was ', 'were ') if gpus[1:] else cause}"
            for cause, gpus in passed.items()
        ] or [placement.why()]
        for reservation in () if candidate.preemptible else self.reservations:
            if not all(reservation.allows_card(capacity, need) for capacity in placement.capacities):
                clauses.append(f"it was expected to end before job {reservation.job.id} could start")
                break
        return "; ".join(clauses)
