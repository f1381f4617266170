"""Room set aside for a job that smaller ones would otherwise pass for ever."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from gpuq.scheduler.admission import gpu_quota
from gpuq.scheduler.capacity import GpuCapacity, NodeCapacity, held_mib, ram_held_mib
from gpuq.scheduler.durations import time_left
from gpuq.scheduler.order import Turn
from gpuq.scheduler.sizing import Need
from gpuq.scheduler.snapshot import RunningJob, WaitingJob

# Guesses can be wrong again and again. So a job that passed another is counted on to stay, and to shelter
# more such jobs, only once it has run for this part of the other's wait. That brings the passing to an end.
SHELTER_FROM = 0.05


class Drain(NamedTuple):
    """What it takes for running jobs to leave enough of something."""

    seconds: float
    founded: bool
    spare_mib: float  # left over once the waiting job has its part


_PLENTY = Drain(0, True, math.inf)


def worth_reserving_for(job: WaitingJob, need: Need, node: NodeCapacity) -> bool:
    """False if the job would still not fit once all of this queue's jobs had ended."""
    cards = sum(capacity.would_fit(need) for capacity in node.gpus_for(job))
    quota = gpu_quota(job.user, job.groups, node.snapshot.rules) - node.snapshot.cards_elsewhere.get(job.user, 0)
    return job.resources.gpus <= min(cards, quota) and (job.resources.ram_mib or 0) <= node.snapshot.ram_mib


class BackfillReservation:
    """One waiting job's claim, worked out only if a later job could otherwise start."""

    def __init__(self, turn: Turn, need: Need, node: NodeCapacity, now: float, at_quota: bool) -> None:
        self.job = turn.job
        self.at_quota = at_quota  # so it waits for its owner's jobs, and holds back nobody else's
        self._turn, self._need, self._node, self._now = turn, need, node, now

    @cached_property
    def cards(self) -> dict[int, Drain]:
        if self.at_quota:
            return {}
        choices = []
        for capacity in self._node.gpus_for(self.job):
            if capacity.would_fit(self._need):
                drain = self._drain_card(capacity)
                # Room only grows on a kept card, so a choice by room stays put, as one by guesses may not.
                soon = drain.seconds if drain.founded and not self._turn.overdue(self._now) else math.inf
                choices.append((not capacity.fits(self._need), soon, -capacity.room_mib, capacity.card.index, drain))
        return {index: drain for *_, index, drain in sorted(choices)[: self.job.resources.gpus]}

    @cached_property
    def ram(self) -> Drain:
        if self.at_quota or not self.job.resources.ram_mib:
            return _PLENTY
        holders = [(job, ram_held_mib(job)) for job in self._node.running]
        return self._drain(holders, self._node.snapshot.ram_mib - self.job.resources.ram_mib)

    @cached_property
    def window_s(self) -> float:
        """A job that takes less than this delays nothing."""
        if self.at_quota:
            own = [(job, 1) for job in self._node.running if job.user == self.job.user and job.gpus]
            return self._drain(own, 0).seconds
        return max(drain.seconds for drain in (self.ram, *self.cards.values()))

    def leaves_card(self, capacity: GpuCapacity, need: Need) -> bool:
        drain = self.cards.get(capacity.card.index)
        return drain is None or (need.mib is not None and need.mib <= drain.spare_mib)

    def leaves_ram(self, job: WaitingJob) -> bool:
        return (job.resources.ram_mib or 0) <= self.ram.spare_mib

    def leaves_quota(self, job: WaitingJob) -> bool:
        if job.user != self.job.user or not job.resources.gpus or not self.job.resources.gpus:
            return True
        return job.resources.gpus + self.job.resources.gpus <= self._node.new_cards_allowed(job)

    def give_spare(self, job: WaitingJob, gpus: Iterable[int], need: Need) -> None:
        """Spare room can be given out only once."""
        self.ram = self.ram._replace(spare_mib=self.ram.spare_mib - (job.resources.ram_mib or 0))
        for index in self.cards.keys() & gpus:
            drain = self.cards[index]
            self.cards[index] = drain._replace(spare_mib=drain.spare_mib - (need.mib or math.inf))

    def _drain_card(self, capacity: GpuCapacity) -> Drain:
        if self._need.mib is None or capacity.card.one_process:
            return self._drain([(job, 1) for job in capacity.jobs], 0)
        holders = [(job, held_mib(job, capacity.card)) for job in capacity.jobs]
        return self._drain(holders, capacity.card.capacity_mib - capacity.outside_mib - self._need.mib)

    def _drain(self, holders: Iterable[tuple[RunningJob, int]], spare_mib: float) -> Drain:
        """The jobs that end last may stay, as far as the spare room holds them."""
        ends = sorted([(*self._time_left(job), mib) for job, mib in holders], reverse=True)
        for place, (seconds, _, mib) in enumerate(ends):
            if mib > spare_mib:
                return Drain(seconds, all(founded for _, founded, _ in ends[place:]), spare_mib)
            spare_mib -= mib
        return Drain(0, True, spare_mib)

    def _time_left(self, job: RunningJob) -> tuple[float, bool]:
        if self._now - job.started_at < SHELTER_FROM * (job.started_at - self._turn.due):
            return 0, False
        return time_left(job, self._node.snapshot, self._now)
