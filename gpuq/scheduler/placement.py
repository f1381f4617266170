"""Which of the cards that a job fits it should have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from gpuq.scheduler.admission import suits
from gpuq.scheduler.capacity import Box, Slot
from gpuq.scheduler.compute import demand, expected_util
from gpuq.scheduler.sizing import Need, need_of
from gpuq.scheduler.snapshot import Waiting
from gpuq.units import format_room

# Readings are noisy, so smaller differences in how far cards would be overloaded do not count.
OVERLOAD_STEP = 20


class Preference(NamedTuple):
    """Sorts cards for one job, the best first."""

    busy: bool
    wanted_empty: bool
    overload: float
    minus_room_mib: int


class Placement:
    """One job's choice among the cards open to it."""

    def __init__(
        self, job: Waiting, need: Need, open_slots: Sequence[Slot], box: Box, waiting: Collection[Waiting]
    ) -> None:
        self._job, self._need, self._open, self._box, self._waiting = job, need, open_slots, box, waiting
        self.slots = list(open_slots) if len(open_slots) == job.resources.gpus else self._choose()

    def why_not(self, slot: Slot) -> str:
        """For an open card with more room than one that was chosen."""
        preference, least = self._preference(slot), max(map(self._preference, self.slots))
        percent = demand(slot, self._box.snapshot).percent
        if preference < least:
            return "would have taken its owner over quota"
        if preference.busy > least.busy:
            return f"was {min(100, percent):.0f}% busy"
        if preference.wanted_empty > least.wanted_empty:
            return f"was left empty for {self._empty_for(slot)}"
        return f"would have been asked for {percent + (self._util or 0):.0f}% of its time"

    def why(self) -> str:
        """For a choice that passed over no card with more room."""
        room = format_room(min(slot.room_mib for slot in self.slots))
        if len(self.slots) == 1:
            return f"it had the most room ({room})"
        return f"they had the most room ({room} or more)"

    def _choose(self) -> list[Slot]:
        preferences = {slot.card.index: self._preference(slot) for slot in self._open}
        ranked = sorted(self._open, key=lambda slot: preferences[slot.card.index])
        wanted, allowed = self._job.resources.gpus, self._box.new_cards_allowed(self._job)
        if allowed < wanted:
            own = self._box.cards_of[self._job.user]
            barred = [slot.card.index for slot in ranked if slot.card.index not in own][int(allowed) :]
            ranked = [slot for slot in ranked if slot.card.index not in barred]
        return _best(ranked, wanted, lambda slot: preferences[slot.card.index])

    def _preference(self, slot: Slot) -> Preference:
        percent = demand(slot, self._box.snapshot).percent
        return Preference(
            busy=percent > self._box.snapshot.rules.busy_percent,
            wanted_empty=self._empty_for(slot) is not None,
            overload=max(0, percent + (self._util or 0) - 100) // OVERLOAD_STEP,
            minus_room_mib=-slot.room_mib,
        )

    @cached_property
    def _util(self) -> float | None:
        return expected_util(self._job, self._box.snapshot)

    def _empty_for(self, slot: Slot) -> str | None:
        """Who would rather have this card stay empty, if the job can go beside others."""
        if slot.jobs or self._need.mib is None or not any(other.jobs for other in self._open):
            return None
        for job, need in self._large_jobs:
            squeezed = need.mib is None or need.mib > slot.room_mib - self._need.mib
            if squeezed and slot.fits(need) and suits(job.resources, slot.card):
                return f"job {job.id}"
        return "the next job that needs a whole GPU" if self._spares_last_card(slot) else None

    @cached_property
    def _large_jobs(self) -> list[tuple[Waiting, Need]]:
        """Waiting jobs that only an empty card can take, and that nothing but room holds back."""
        box = self._box
        shared_mib = max(slot.room_mib for slot in self._open if slot.jobs)
        return [
            (job, need)
            for job in sorted(self._waiting, key=lambda job: job.id)
            if job is not self._job and 0 < job.resources.gpus <= box.new_cards_allowed(job)
            if not box.sweep_is_full(job)
            if (need := need_of(job, box.snapshot)).mib is None or need.mib > shared_mib
        ]

    def _spares_last_card(self, slot: Slot) -> bool:
        """Where whole cards are in use, the last one stays free if sharing is known to slow nobody."""
        box = self._box
        if self._util is None or any(not other.jobs for other in box.slots.values() if other is not slot):
            return False
        if not any(job.gpus and job.reserved_mib is None for job in box.running):
            return False
        demands = [demand(other, box.snapshot) for other in self._open if other.jobs]
        easy = sum(certain and percent + self._util <= 100 for percent, certain in demands)
        return easy >= self._job.resources.gpus


def _best(ranked: list[Slot], wanted: int, preference: Callable[[Slot], Preference]) -> list[Slot]:
    """The most preferred cards, and among equals those nearest to each other."""
    if wanted in (1, len(ranked)):
        return ranked[:wanted]
    last = preference(ranked[wanted - 1])
    sure = [slot for slot in ranked if preference(slot) < last]
    tied = [slot for slot in ranked if preference(slot) == last]
    groups = []
    for seed in tied:
        group, others = [*sure, seed], [slot for slot in tied if slot is not seed]
        while len(group) < wanted:
            distances = [_distance(slot, group) for slot in others]
            group.append(others.pop(distances.index(min(distances))))
        groups.append(group)
    return min(groups, key=lambda group: sum(_distance(slot, group) for slot in group))


def _distance(slot: Slot, group: Sequence[Slot]) -> int:
    return sum(slot.card.distances.get(other.card.index, 0) for other in group)
