"""Which waiting jobs start now, and where."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from enum import Enum, auto
from typing import NamedTuple

from gpuq.scheduler.backfill import Keep, worth_keeping_for
from gpuq.scheduler.capacity import Box, Slot
from gpuq.scheduler.order import LineKey, Order, Turn, line_of
from gpuq.scheduler.placement import Placement
from gpuq.scheduler.sizing import Need, need_of
from gpuq.scheduler.snapshot import Snapshot, Start, Waiting
from gpuq.text import name_gpus
from gpuq.units import format_size


class Lack(Enum):
    SWEEP = auto()
    QUOTA = auto()
    RAM = auto()
    CPU = auto()
    ROOM = auto()


class Obstacle(NamedTuple):
    lack: Lack
    keep: Keep | None = None  # if there is enough, but it is kept for another job


_SWEEP, _QUOTA, _RAM, _CPU, _ROOM = map(Obstacle, Lack)


def plan(snapshot: Snapshot, now: float, gone: Collection[int] = ()) -> list[Start]:
    """`gone` are jobs of the backlog to take as started already, for looking ahead."""
    if snapshot.paused or not snapshot.backlog:
        return []
    state = Round(snapshot, now)
    decisions = state.starts(gone)
    starts = []
    while state.box.might_take_more() and (start := next(decisions, None)):
        starts.append(start)
    return starts


class Round:
    """One pass over the waiting jobs, in fair-share order."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.box = Box(snapshot)
        self.keeps: list[Keep] = []
        self._claimed: set[LineKey] = set()  # only the first blocked job of a line has a claim
        self._keeps_cards = False

    def starts(self, gone: Collection[int] = ()) -> Iterator[Start]:
        order = Order(self.snapshot, self.now, gone)
        for turn in order:
            need = need_of(turn.job, self.snapshot)
            found = self.open_slots(turn.job, need, turn.takes.seconds)
            if not isinstance(found, Obstacle):
                yield self._start(turn, need, found, order)
            elif found is not _SWEEP and found.keep is None:
                self._claim(turn, need, at_quota=found is _QUOTA)

    def open_slots(self, job: Waiting, need: Need, seconds: float) -> list[Slot] | Obstacle:
        """The cards that a job which takes so long may choose from, or why it cannot start."""
        box, wanted = self.box, job.resources.gpus
        if box.sweep_is_full(job):
            return _SWEEP
        slots = [slot for slot in box.slots_for(job) if slot.fits(need)] if wanted else []
        if not box.quota_allows(job, slots):
            return _QUOTA
        if len(slots) < wanted:
            return _ROOM
        if job.resources.ram_mib and job.resources.ram_mib > box.ram_mib:
            return _RAM
        if not wanted and box.cpu_places <= 0:
            return _CPU
        for keep in self.keeps:
            if seconds < keep.window_s or keep.job.id == job.id:
                continue
            slots = [slot for slot in slots if keep.leaves_card(slot, need)]
            if len(slots) < wanted or not box.quota_allows(job, slots):
                return Obstacle(Lack.ROOM, keep)
            if not keep.leaves_ram(job):
                return Obstacle(Lack.RAM, keep)
            if not keep.leaves_quota(job):
                return Obstacle(Lack.QUOTA, keep)
        return slots

    def _claim(self, turn: Turn, need: Need, at_quota: bool) -> None:
        job = turn.job
        on_gpus = job.resources.gpus > 0
        if line_of(job) in self._claimed or not (on_gpus or job.resources.ram_mib):
            return
        # Cards that are kept stand idle, so as a rule they are kept for one job at a time.
        second = on_gpus and not at_quota and self._keeps_cards
        if (not second or turn.overdue(self.now)) and worth_keeping_for(job, need, self.box):
            self._claimed.add(line_of(job))
            self._keeps_cards |= on_gpus and not at_quota
            self.keeps.append(Keep(turn, need, self.box, self.now, at_quota))

    def _start(self, turn: Turn, need: Need, open_slots: list[Slot], order: Order) -> Start:
        job = turn.job
        placement = Placement(job, need, open_slots, self.box, order.waiting.values())
        gpus = tuple(sorted(slot.card.index for slot in placement.slots))
        why = self._why(turn, need, placement, open_slots) if gpus else "it needs no GPU"
        for keep in self.keeps:
            if turn.takes.seconds >= keep.window_s:
                keep.give_spare(job, gpus, need)
        self.box.start(job, gpus, need.mib, self.now)
        order.note_start(job, sum(need.mib / s.card.capacity_mib if need.mib else 1 for s in placement.slots))
        return Start(job=job.id, gpus=gpus, reserved_mib=need.mib, why=why)

    def _why(self, turn: Turn, need: Need, placement: Placement, open_slots: list[Slot]) -> str:
        chosen = {slot.card.index for slot in placement.slots}
        least_mib = min(slot.room_mib for slot in placement.slots)
        passed: dict[str, list[int]] = {}
        for slot in self.box.slots_for(turn.job):
            if slot.room_mib > least_mib and slot.card.index not in chosen and slot.fits(need):
                if any(slot is other for other in open_slots):
                    cause = placement.why_not(slot)
                else:
                    keep = next(keep for keep in self.keeps if not keep.leaves_card(slot, need))
                    cause = f"was kept for job {keep.job.id}"
                passed.setdefault(cause, []).append(slot.card.index)
        clauses = [
            f"{name_gpus(gpus)} had more room but {cause.replace('was ', 'were ') if gpus[1:] else cause}"
            for cause, gpus in passed.items()
        ] or [placement.why()]
        for keep in self.keeps:
            if not all(keep.leaves_card(slot, need) for slot in placement.slots):
                clauses.append(f"it was expected to end before job {keep.job.id} could start")
                break
        if need.why:
            clauses.append(f"given {format_size(need.mib) if need.mib else 'whole GPUs'} because {need.why}")
        return "; ".join(clauses)
