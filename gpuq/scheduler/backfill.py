"""Reserves room for a blocked job, which smaller jobs would otherwise overtake for ever.

A later job may still start (backfill) if it should end before the blocked job can start, or if it needs only room
that the blocked job will not use.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from gpuq.scheduler.admission import gpu_quota
from gpuq.scheduler.capacity import GpuCapacity, NodeCapacity, promised_mib, ram_held_mib
from gpuq.scheduler.order import Candidate
from gpuq.scheduler.predictions import age_s, end_is_known, time_left
from gpuq.scheduler.reclaim import WHOLE_BESIDE
from gpuq.scheduler.sizing import Need
from gpuq.scheduler.snapshot import RunningJob, WaitingJob

# A backfilled job's expected end leaves time for further backfill, so wrong estimates could delay the blocked job for
# ever. To prevent that, a backfilled job counts as about to end until its age is this fraction of the time for which
# the blocked job had waited when it started.
MIN_AGE_FRACTION = 0.05
# Nobody knows when a job with no limit will end, but the older it is, the longer it tends to go on. Room is kept behind
# it only while its age is a small fraction of the blocked job's wait. So a stream of jobs cannot pass for ever, and a
# server keeps no card idle. Behind a young job little is at stake, so the whole wait counts.
PATIENCE = 0.02
YOUNG_S = 600


class Vacancy(NamedTuple):
    """When running jobs will have freed enough of a card, or of RAM, for the blocked job."""

    seconds: float
    reliable: bool
    spare_mib: float  # what the blocked job will leave unused
    endless: tuple[RunningJob, ...] = ()  # the jobs in the way whose end cannot be foreseen


class _End(NamedTuple):
    """Sorts the jobs in the way by when they will end."""

    endless: bool
    seconds: float
    reliable: bool
    mib: int
    id: int
    job: RunningJob


_NO_WAIT = Vacancy(0, True, math.inf)


def worth_reserving_for(job: WaitingJob, need: Need, node: NodeCapacity) -> bool:
    """False if the job would still not fit once all of this queue's jobs had ended."""
    cards = sum(capacity.would_fit(need) for capacity in node.gpus_for(job))
    quota = gpu_quota(job.user, job.groups, node.snapshot.rules) - node.snapshot.cards_elsewhere.get(job.user, 0)
    return job.resources.gpus <= min(cards, quota) and (job.resources.ram_mib or 0) <= node.snapshot.ram_mib


class BackfillReservation:
    """The room reserved for one blocked job."""

    def __init__(self, candidate: Candidate, need: Need, node: NodeCapacity, now: float, at_quota: bool) -> None:
        self.job = candidate.job
        self.at_quota = at_quota  # then it waits only for its owner's jobs, and no cards are reserved
        self._candidate, self._need, self._node, self._now = candidate, need, node, now

    @property
    def can_pause_others(self) -> bool:
        """Whether it is a short job that will have room enough beside paused ones."""
        largest_mib = max((card.capacity_mib for card in self._node.snapshot.cards), default=0)
        fits = (self._need.mib or 0) <= largest_mib * (1 - WHOLE_BESIDE)
        return self._candidate.short and fits and not (self.at_quota or self.job.resources.ram_mib)

    @cached_property
    def cards(self) -> dict[int, Vacancy]:
        if self.at_quota:
            return {}
        choices = []
        for capacity in self._node.gpus_for(self.job):
            if capacity.would_fit(self._need):
                vacancy = self._card_vacancy(capacity)
                # A choice by room is stable between rounds, since a reserved card only gains room.
                # Estimates can change, so an overdue job ignores them.
                soon = vacancy.seconds if vacancy.reliable and not self._candidate.overdue(self._now) else math.inf
                rank = not capacity.fits(self._need), bool(vacancy.endless), soon, -capacity.room_mib
                choices.append((*rank, capacity.card.index, vacancy))
        return {index: vacancy for *_, index, vacancy in sorted(choices)[: self.job.resources.gpus]}

    @cached_property
    def ram(self) -> Vacancy:
        if self.at_quota or not self.job.resources.ram_mib:
            return _NO_WAIT
        holders = [(job, ram_held_mib(job)) for job in self._node.running]
        return self._vacancy(holders, self._node.snapshot.ram_mib - self.job.resources.ram_mib)

    @cached_property
    def _vacancies(self) -> list[Vacancy]:
        if self.at_quota:
            return [
                self._vacancy([(job, 1) for job in self._node.running if job.user == self.job.user and job.gpus], 0)
            ]
        return [self.ram, *self.cards.values()]

    @cached_property
    def window_s(self) -> float:
        """The time until the blocked job can start. A shorter job does not delay it."""
        return max(vacancy.seconds for vacancy in self._vacancies)

    @property
    def endless(self) -> list[RunningJob]:
        """While there are any, keeping room would bring the start no nearer."""
        return list({job.id: job for vacancy in self._vacancies for job in vacancy.endless}.values())

    def allows_card(self, capacity: GpuCapacity, need: Need) -> bool:
        vacancy = self.cards.get(capacity.card.index)
        return vacancy is None or (need.mib is not None and need.mib <= vacancy.spare_mib)

    def allows_ram(self, job: WaitingJob) -> bool:
        return (job.resources.ram_mib or 0) <= self.ram.spare_mib

    def allows_quota(self, job: WaitingJob) -> bool:
        if job.user != self.job.user or not job.resources.gpus or not self.job.resources.gpus:
            return True
        return job.resources.gpus + self.job.resources.gpus <= self._node.new_cards_allowed(job)

    def use_spare(self, job: WaitingJob, gpus: Iterable[int], mib: int | None) -> None:
        """Subtracts a backfilled job's needs from the spare room."""
        self.ram = self.ram._replace(spare_mib=self.ram.spare_mib - (job.resources.ram_mib or 0))
        for index in self.cards.keys() & gpus:
            vacancy = self.cards[index]
            self.cards[index] = vacancy._replace(spare_mib=vacancy.spare_mib - (mib or math.inf))

    def _card_vacancy(self, capacity: GpuCapacity) -> Vacancy:
        if self._need.mib is None or capacity.card.one_process:
            return self._vacancy([(job, 1) for job in capacity.jobs], 0)
        holders = [(job, promised_mib(job, capacity.card)) for job in capacity.jobs]
        return self._vacancy(holders, capacity.card.capacity_mib - capacity.outside_mib - self._need.mib)

    def _vacancy(self, holders: Iterable[tuple[RunningJob, int]], spare_mib: float) -> Vacancy:
        """The blocked job need not wait for the jobs that end last, as long as they fit in `spare_mib`."""
        ends = sorted([self._end(job, mib) for job, mib in holders if not job.resources.preemptible], reverse=True)
        for place, end in enumerate(ends):
            if end.mib > spare_mib:
                rest = ends[place:]
                seconds, reliable = max(end.seconds for end in rest), all(end.reliable for end in rest)
                return Vacancy(seconds, reliable, spare_mib, tuple(end.job for end in rest if end.endless))
            spare_mib -= end.mib
        return Vacancy(0, True, spare_mib)

    @cached_property
    def _passed_since(self) -> float:
        """Since when no job of its size has started. If such jobs do start, it waits for its turn, and not for room."""
        asked, mib = self.job.resources, self._need.mib or math.inf
        if self.at_quota or asked.gpu_ids or asked.gpu_type or asked.ram_mib:
            return self.job.since
        starts = self._node.snapshot.recent.last_starts.items()
        return max([self.job.since, *(at for size, at in starts if size[0] >= asked.gpus and size[1] >= mib)])

    def _end(self, job: RunningJob, mib: int) -> _End:
        snapshot, now = self._node.snapshot, self._now
        waited_s = now - self._passed_since
        patience_s = max(PATIENCE * waited_s, min(YOUNG_S, waited_s))
        endless = age_s(job, now) > patience_s and not end_is_known(job, snapshot, now)
        if now - job.started_at < MIN_AGE_FRACTION * (job.started_at - self._candidate.due):
            return _End(endless, 0, False, mib, job.id, job)
        return _End(endless, *time_left(job, snapshot, now), mib, job.id, job)
