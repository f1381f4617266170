"""Which waiting jobs start now, and where."""

from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import NamedTuple

from gpuq.scheduler.backfill import BackfillReservation, worth_reserving_for
from gpuq.scheduler.capacity import GpuCapacity, NodeCapacity
from gpuq.scheduler.order import Candidate, LineKey, Order, line_of
from gpuq.scheduler.placement import Placement
from gpuq.scheduler.predictions import Need, need_of
from gpuq.scheduler.snapshot import Snapshot, Start, WaitingJob
from gpuq.text import name_gpus
from gpuq.units import format_size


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


def plan(snapshot: Snapshot, now: float, gone: Collection[int] = ()) -> list[Start]:
    """`gone` are jobs in the backlog to treat as already started, when start times are estimated."""
    if snapshot.paused or not snapshot.backlog:
        return []
    state = Round(snapshot, now)
    decisions = state.starts(gone)
    starts = []
    while state.node.might_take_more() and (start := next(decisions, None)):
        starts.append(start)
    return starts


class Round:
    """One pass over the waiting jobs, in fair-share order."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.node = NodeCapacity(snapshot)
        self.reservations: list[BackfillReservation] = []
        self._reserved_lines: set[LineKey] = set()  # only the first blocked job of a line gets a reservation
        self._reserves_cards = False

    def starts(self, gone: Collection[int] = ()) -> Iterator[Start]:
        order = Order(self.snapshot, self.now, gone)
        for candidate in order:
            need = need_of(candidate.job, self.snapshot)
            found = self.open_gpus(candidate.job, need, candidate.duration.seconds)
            if not isinstance(found, Obstacle):
                yield self._start(candidate, need, found, order)
            elif found is not _SWEEP and found.reservation is None:
                self._reserve(candidate, need, at_quota=found is _QUOTA)

    def open_gpus(self, job: WaitingJob, need: Need, seconds: float) -> list[GpuCapacity] | Obstacle:
        """The cards that the job may choose from if it runs for `seconds`, or why it cannot start."""
        node, wanted = self.node, job.resources.gpus
        if node.sweep_is_full(job):
            return _SWEEP
        capacities = [capacity for capacity in node.gpus_for(job) if capacity.fits(need)] if wanted else []
        if not node.quota_allows(job, capacities):
            return _QUOTA
        if len(capacities) < wanted:
            return _ROOM
        if job.resources.ram_mib and job.resources.ram_mib > node.ram_mib:
            return _RAM
        if not wanted and node.cpu_slots <= 0:
            return _CPU
        for reservation in self.reservations:
            if seconds < reservation.window_s or reservation.job.id == job.id:
                continue
            capacities = [capacity for capacity in capacities if reservation.allows_card(capacity, need)]
            if len(capacities) < wanted or not node.quota_allows(job, capacities):
                return Obstacle(Shortage.ROOM, reservation)
            if not reservation.allows_ram(job):
                return Obstacle(Shortage.RAM, reservation)
            if not reservation.allows_quota(job):
                return Obstacle(Shortage.QUOTA, reservation)
        return capacities

    def _reserve(self, candidate: Candidate, need: Need, at_quota: bool) -> None:
        job = candidate.job
        on_gpus = job.resources.gpus > 0
        if line_of(job) in self._reserved_lines or not (on_gpus or job.resources.ram_mib):
            return
        # Reserved cards stand idle, so a second job gets a reservation only when it is overdue.
        second = on_gpus and not at_quota and self._reserves_cards
        if (not second or candidate.overdue(self.now)) and worth_reserving_for(job, need, self.node):
            self._reserved_lines.add(line_of(job))
            self._reserves_cards |= on_gpus and not at_quota
            self.reservations.append(BackfillReservation(candidate, need, self.node, self.now, at_quota))

    def _start(self, candidate: Candidate, need: Need, open_gpus: list[GpuCapacity], order: Order) -> Start:
        job = candidate.job
        placement = Placement(job, need, open_gpus, self.node, order.waiting.values())
        gpus = tuple(sorted(capacity.card.index for capacity in placement.capacities))
        why = self._why(candidate, need, placement, open_gpus) if gpus else "it needs no GPU"
        for reservation in self.reservations:
            if candidate.duration.seconds >= reservation.window_s:
                reservation.use_spare(job, gpus, need)
        self.node.start(job, gpus, need.mib, self.now)
        order.note_start(job, sum(need.mib / s.card.capacity_mib if need.mib else 1 for s in placement.capacities))
        return Start(job=job.id, gpus=gpus, reserved_mib=need.mib, why=why)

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
        for reservation in self.reservations:
            if not all(reservation.allows_card(capacity, need) for capacity in placement.capacities):
                clauses.append(f"it was expected to end before job {reservation.job.id} could start")
                break
        if need.why:
            clauses.append(f"given {format_size(need.mib) if need.mib else 'whole GPUs'} because {need.why}")
        return "; ".join(clauses)
