"""Chooses among the cards that a job fits, by their room and by how busy they will be."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from gpuq.scheduler.admission import suits
from gpuq.scheduler.bookings import booked_now
from gpuq.scheduler.capacity import GpuCapacity, NodeCapacity
from gpuq.scheduler.sizing import Need, need_of
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob
from gpuq.units import format_room

# An earlier run predicts a job's utilisation best if it used at least this fraction of the job's --mem.
ALIKE_FROM = 0.7


class Demand(NamedTuple):
    """How much of a card's time is wanted, counting jobs that are still starting up."""

    percent: float
    certain: bool  # false if the utilisation of a job on the card is unknown


def expected_util(job: WaitingJob | RunningJob, snapshot: Snapshot) -> float | None:
    signature = job.signature
    runs = snapshot.estimator.program(signature).utils + [
        (other.signature.words, max(other.used_mib.values(), default=None), max(other.util.values()))
        for other in snapshot.running
        if other.signature.program == signature.program and other.util and other.user == job.user
    ]
    alike = [util for words, _, util in runs if words == signature.words]
    if not alike and (asked := job.resources.mem_mib):
        alike = [util for _, mib, util in runs if mib and asked * ALIKE_FROM <= mib <= asked]
    alike = alike or [util for _, _, util in runs]
    return sum(alike) / len(alike) if alike else None


def demand(capacity: GpuCapacity, snapshot: Snapshot) -> Demand:
    utils = [
        job.util[capacity.card.index] if capacity.card.index in job.util else expected_util(job, snapshot)
        for job in capacity.jobs
        if not job.pause
    ]
    outside = sum(outsider.util for outsider in capacity.card.outsiders)
    return Demand(outside + sum(util or 0 for util in utils), certain=None not in utils)


# Readings are noisy, so smaller differences in how far cards would be overloaded do not count.
OVERLOAD_STEP = 20


class Preference(NamedTuple):
    """Sorts cards for one job, the best first."""

    not_booked: bool
    busy: bool
    wanted_empty: bool
    overload: float
    minus_room_mib: int


class Placement:
    """One job's choice among the cards open to it."""

    def __init__(
        self,
        job: WaitingJob,
        need: Need,
        open_gpus: Sequence[GpuCapacity],
        node: NodeCapacity,
        waiting: Collection[WaitingJob],
    ) -> None:
        self._job, self._need, self._open, self._node, self._waiting = job, need, open_gpus, node, waiting
        self.capacities = list(open_gpus) if len(open_gpus) == job.resources.gpus else self._choose()

    def why_not(self, capacity: GpuCapacity) -> str:
        """Why this card was not chosen, although it has more room than one that was."""
        preference, least = self._preference(capacity), max(map(self._preference, self.capacities))
        percent = demand(capacity, self._node.snapshot).percent
        if preference < least:
            return "would have taken its owner over quota"
        if preference.not_booked > least.not_booked:
            return "was not among those that its owner had booked"
        if preference.busy > least.busy:
            return f"was {min(100, percent):.0f}% busy"
        if preference.wanted_empty > least.wanted_empty:
            return f"was left empty for {self._empty_for(capacity)}"
        return f"would have been asked for {percent + (self._util or 0):.0f}% of its time"

    def why(self) -> str:
        """The reason for the choice, if no other card had more room."""
        room = format_room(min(capacity.room_mib for capacity in self.capacities))
        if len(self.capacities) == 1:
            return f"it had the most room ({room})"
        return f"they had the most room ({room} or more)"

    def _choose(self) -> list[GpuCapacity]:
        preferences = {capacity.card.index: self._preference(capacity) for capacity in self._open}
        ranked = sorted(self._open, key=lambda capacity: preferences[capacity.card.index])
        wanted, allowed = self._job.resources.gpus, self._node.new_cards_allowed(self._job)
        if allowed < wanted:
            own = self._node.cards_of[self._job.user]
            barred = [capacity.card.index for capacity in ranked if capacity.card.index not in own][int(allowed) :]
            ranked = [capacity for capacity in ranked if capacity.card.index not in barred]
        return _best(ranked, wanted, lambda capacity: preferences[capacity.card.index])

    def _preference(self, capacity: GpuCapacity) -> Preference:
        percent = demand(capacity, self._node.snapshot).percent
        return Preference(
            not_booked=capacity.card.index not in booked_now(self._job.user, self._node.snapshot, self._node.now),
            busy=percent > self._node.snapshot.rules.busy_percent,
            wanted_empty=self._empty_for(capacity) is not None,
            overload=max(0, percent + (self._util or 0) - 100) // OVERLOAD_STEP,
            minus_room_mib=-capacity.room_mib,
        )

    @cached_property
    def _util(self) -> float | None:
        return expected_util(self._job, self._node.snapshot)

    def _empty_for(self, capacity: GpuCapacity) -> str | None:
        """The job for which this card should stay empty, given that this one can share another card."""
        if capacity.jobs or self._need.mib is None or not any(other.jobs for other in self._open):
            return None
        for job, need in self._large_jobs:
            squeezed = need.mib is None or need.mib > capacity.room_mib - self._need.mib
            if squeezed and capacity.fits(need) and suits(job.resources, capacity.card):
                return f"job {job.id}"
        return "the next job that needs a whole GPU" if self._spares_last_card(capacity) else None

    @cached_property
    def _large_jobs(self) -> list[tuple[WaitingJob, Need]]:
        """Waiting jobs that only an empty card can take, and that nothing but room holds back."""
        node = self._node
        shared_mib = max(capacity.room_mib for capacity in self._open if capacity.jobs)
        return [
            (job, need)
            for job in sorted(self._waiting, key=lambda job: job.id)
            if job is not self._job and 0 < job.resources.gpus <= node.new_cards_allowed(job)
            if not node.sweep_is_full(job)
            if (need := need_of(job, node.snapshot)).mib is None or need.mib > shared_mib
        ]

    def _spares_last_card(self, capacity: GpuCapacity) -> bool:
        """While whole-card jobs run, the last empty card stays free if sharing another is known to slow no job."""
        node = self._node
        if self._util is None or any(not other.jobs for other in node.capacities.values() if other is not capacity):
            return False
        if not any(job.gpus and job.reserved_mib is None for job in node.running):
            return False
        demands = [demand(other, node.snapshot) for other in self._open if other.jobs]
        easy = sum(certain and percent + self._util <= 100 for percent, certain in demands)
        return easy >= self._job.resources.gpus


def _best(ranked: list[GpuCapacity], wanted: int, preference: Callable[[GpuCapacity], Preference]) -> list[GpuCapacity]:
    """The most preferred cards, and among equals those nearest to each other."""
    if wanted in (1, len(ranked)):
        return ranked[:wanted]
    last = preference(ranked[wanted - 1])
    sure = [capacity for capacity in ranked if preference(capacity) < last]
    tied = [capacity for capacity in ranked if preference(capacity) == last]
    groups = []
    for seed in tied:
        group, others = [*sure, seed], [capacity for capacity in tied if capacity is not seed]
        while len(group) < wanted:
            distances = [_distance(capacity, group) for capacity in others]
            group.append(others.pop(distances.index(min(distances))))
        groups.append(group)
    return min(groups, key=lambda group: sum(_distance(capacity, group) for capacity in group))


def _distance(capacity: GpuCapacity, group: Sequence[GpuCapacity]) -> int:
    return sum(capacity.card.distances.get(other.card.index, 0) for other in group)
