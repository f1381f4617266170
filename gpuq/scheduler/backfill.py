"""Room set aside for a job that smaller ones would otherwise pass for ever."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from gpuq.scheduler.admission import gpu_quota
from gpuq.scheduler.capacity import Box, Slot, ram_held_mib
from gpuq.scheduler.durations import time_left
from gpuq.scheduler.order import Turn
from gpuq.scheduler.room import held_mib
from gpuq.scheduler.sizing import Need
from gpuq.scheduler.snapshot import Running, Waiting

# Guesses can be wrong again and again. So a job that passed another is counted on to stay, and to shelter
# more such jobs, only once it has run for this part of the other's wait. That brings the passing to an end.
SHELTER_FROM = 0.05


class Drain(NamedTuple):
    """What it takes for running jobs to leave enough of something."""

    seconds: float
    founded: bool
    spare_mib: float  # left over once the waiting job has its part


_PLENTY = Drain(0, True, math.inf)


def worth_keeping_for(job: Waiting, need: Need, box: Box) -> bool:
    """False if the job would still not fit once all of this queue's jobs had ended."""
    cards = sum(slot.would_fit(need) for slot in box.slots_for(job))
    quota = gpu_quota(job.user, job.groups, box.snapshot.rules) - box.snapshot.cards_elsewhere.get(job.user, 0)
    return job.resources.gpus <= min(cards, quota) and (job.resources.ram_mib or 0) <= box.snapshot.ram_mib


class Keep:
    """One waiting job's claim, worked out only if a later job could otherwise start."""

    def __init__(self, turn: Turn, need: Need, box: Box, now: float, at_quota: bool) -> None:
        self.job = turn.job
        self.at_quota = at_quota  # so it waits for its owner's jobs, and holds back nobody else's
        self._turn, self._need, self._box, self._now = turn, need, box, now

    @cached_property
    def cards(self) -> dict[int, Drain]:
        if self.at_quota:
            return {}
        choices = []
        for slot in self._box.slots_for(self.job):
            if slot.would_fit(self._need):
                drain = self._drain_card(slot)
                # Room only grows on a kept card, so a choice by room stays put, as one by guesses may not.
                soon = drain.seconds if drain.founded and not self._turn.overdue(self._now) else math.inf
                choices.append((not slot.fits(self._need), soon, -slot.room_mib, slot.card.index, drain))
        return {index: drain for *_, index, drain in sorted(choices)[: self.job.resources.gpus]}

    @cached_property
    def ram(self) -> Drain:
        if self.at_quota or not self.job.resources.ram_mib:
            return _PLENTY
        holders = [(job, ram_held_mib(job)) for job in self._box.running]
        return self._drain(holders, self._box.snapshot.ram_mib - self.job.resources.ram_mib)

    @cached_property
    def window_s(self) -> float:
        """A job that takes less than this delays nothing."""
        if self.at_quota:
            own = [(job, 1) for job in self._box.running if job.user == self.job.user and job.gpus]
            return self._drain(own, 0).seconds
        return max(drain.seconds for drain in (self.ram, *self.cards.values()))

    def leaves_card(self, slot: Slot, need: Need) -> bool:
        drain = self.cards.get(slot.card.index)
        return drain is None or (need.mib is not None and need.mib <= drain.spare_mib)

    def leaves_ram(self, job: Waiting) -> bool:
        return (job.resources.ram_mib or 0) <= self.ram.spare_mib

    def leaves_quota(self, job: Waiting) -> bool:
        if job.user != self.job.user or not job.resources.gpus or not self.job.resources.gpus:
            return True
        return job.resources.gpus + self.job.resources.gpus <= self._box.new_cards_allowed(job)

    def give_spare(self, job: Waiting, gpus: Iterable[int], need: Need) -> None:
        """Spare room can be given out only once."""
        self.ram = self.ram._replace(spare_mib=self.ram.spare_mib - (job.resources.ram_mib or 0))
        for index in self.cards.keys() & gpus:
            drain = self.cards[index]
            self.cards[index] = drain._replace(spare_mib=drain.spare_mib - (need.mib or math.inf))

    def _drain_card(self, slot: Slot) -> Drain:
        if self._need.mib is None or slot.card.one_process:
            return self._drain([(job, 1) for job in slot.jobs], 0)
        holders = [(job, held_mib(job, slot.card)) for job in slot.jobs]
        return self._drain(holders, slot.card.capacity_mib - slot.outside_mib - self._need.mib)

    def _drain(self, holders: Iterable[tuple[Running, int]], spare_mib: float) -> Drain:
        """The jobs that end last may stay, as far as the spare room holds them."""
        ends = sorted([(*self._time_left(job), mib) for job, mib in holders], reverse=True)
        for place, (seconds, _, mib) in enumerate(ends):
            if mib > spare_mib:
                return Drain(seconds, all(founded for _, founded, _ in ends[place:]), spare_mib)
            spare_mib -= mib
        return Drain(0, True, spare_mib)

    def _time_left(self, job: Running) -> tuple[float, bool]:
        if self._now - job.started_at < SHELTER_FROM * (job.started_at - self._turn.due):
            return 0, False
        return time_left(job, self._box.snapshot, self._now)
