"""The order in which jobs are tried: users by fair share, and each user's jobs by priority and age."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from gpuq.scheduler.fairshare import AHEAD_S, is_within_share, standings
from gpuq.scheduler.predictions import Duration, duration, is_short, limit_s
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob

# How many different requests are tried in order: of all users together, and at most of one.
LOOKAHEAD = 40
OWN_LOOKAHEAD = 24
LONG_S = 1800
LONG_JOB_DELAY = 4  # a long job sorts this many seconds later for each GPU-second past LONG_S
MAX_DELAY_S = 14 * 86400
BATCH_S = 60
OVERDUE_S = 3 * 86400
STARVED_S = 14 * 86400

LineKey = tuple[str, bool]  # a user has one line for GPU jobs and one for the rest
Rank = tuple[bool, bool, bool, bool, float, float, int, LineKey]


class Candidate(NamedTuple):
    """A waiting job, as a tuple that sorts one user's jobs. Ids differ, so the last three fields are never compared."""

    not_front: bool
    preemptible: bool
    minus_priority: int
    in_turn: bool  # false for a short job that goes before longer ones
    due: float  # when it became free to start, plus the delay for a long job
    minus_mib: int  # within a batch; otherwise 0
    id: int
    job: WaitingJob
    duration: Duration
    short: bool

    def overdue(self, now: float) -> bool:
        return now >= self.due + OVERDUE_S


def _is_alone(job: WaitingJob, snapshot: Snapshot) -> bool:
    """Whether it came after its owner's last short job started, and no job of its program runs."""
    if job.since <= snapshot.recent.last_short_starts.get(job.user, -1):
        return False
    return all(other.signature.program != job.signature.program for other in snapshot.running)


def candidate_for(job: WaitingJob, snapshot: Snapshot) -> Candidate:
    expected, due = duration(job, snapshot), job.since
    # A generous --time is only a limit, and must not cost a job its place.
    if expected.seconds > LONG_S and expected.reliable and not job.resources.time_s:
        due += min(MAX_DELAY_S, LONG_JOB_DELAY * (expected.seconds - LONG_S) * job.resources.gpus)
    preemptible = bool(job.resources.preemptible)
    short = not preemptible and is_short(job, snapshot)
    # Of many that are only guessed to be short, one goes first: otherwise any sweep would pass everyone.
    said = limit_s(job, snapshot) <= snapshot.rules.short_s
    goes_first = short and (said or _is_alone(job, snapshot)) and is_within_share(job.user, snapshot)
    return Candidate(not job.front, preemptible, -job.priority, not goes_first, due, 0, job.id, job, expected, short)


def line_of(job: WaitingJob | RunningJob) -> LineKey:
    return job.user, job.resources.gpus > 0


class _Lines:
    """A heap of candidates for each line. Fair share picks the line that goes next."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._now = now
        self._heaps: defaultdict[LineKey, list[Candidate]] = defaultdict(list)
        self._unranked: list[LineKey] = []
        self._served: set[LineKey] = set()  # in this round
        self._batches: dict[Hashable, float] = {}
        # Jobs without GPUs compete for other things, so their lines go by how many of them run now.
        self._standing: defaultdict[LineKey, float] = defaultdict(float)
        self._standing.update({(user, True): use for user, use in standings(snapshot).items()})
        self._earliest_running: dict[str, int] = {}
        for job in snapshot.running:
            self.note_running(job, 0)  # `standings` has counted its cards already

    def add(self, candidate: Candidate) -> None:
        key = line_of(candidate.job)
        if not self._heaps[key]:
            self._unranked.append(key)
        if self._now >= candidate.due + STARVED_S:  # so that its owner's short jobs do not pass it for ever
            candidate = candidate._replace(in_turn=False)
        heapq.heappush(self._heaps[key], self._batched(candidate))

    def _batched(self, candidate: Candidate) -> Candidate:
        """Sorts similar jobs that were submitted together by size, so that the largest do not run alone at the end."""
        job = candidate.job
        if not job.resources.mem_mib or not candidate.duration.reliable:
            return candidate
        batch = job.user, job.signature.program, job.priority, job.resources.gpus, candidate.duration.seconds
        due = self._batches.setdefault(batch, candidate.due)
        return (
            candidate._replace(due=due, minus_mib=-job.resources.mem_mib)
            if 0 <= candidate.due - due <= BATCH_S
            else candidate
        )

    def note_running(self, job: WaitingJob | RunningJob, gpu_share: float) -> None:
        if isinstance(job, WaitingJob):
            self._served.add(line_of(job))
        self._standing[line_of(job)] += AHEAD_S * (gpu_share if job.resources.gpus else 1)
        self._earliest_running[job.user] = min(job.id, self._earliest_running.get(job.user, job.id))

    def __iter__(self) -> Iterator[Candidate]:
        """While iterating, the caller may start the latest candidate and add more."""
        ranks: list[Rank] = []
        while True:
            for key in self._unranked:
                heapq.heappush(ranks, self._rank(key))
            self._unranked.clear()
            if not ranks:
                return
            key = heapq.heappop(ranks)[-1]
            candidate = heapq.heappop(self._heaps[key])
            if self._heaps[key]:
                self._unranked.append(key)
            yield candidate

    def _rank(self, key: LineKey) -> Rank:
        candidate = self._heaps[key][0]
        starved = self._is_starved(candidate)
        return (
            candidate.not_front,
            candidate.preemptible,
            not starved,
            candidate.in_turn or not candidate.short or (key in self._served and not candidate.job.resources.time_s),
            0 if starved else self._standing[key],
            candidate.job.since,
            candidate.id,
            key,
        )

    def _is_starved(self, candidate: Candidate) -> bool:
        """Whether the job has waited so long that it goes before fair share. One job of a user does so at a time."""
        if not candidate.overdue(self._now):
            return False
        if (earliest := self._earliest_running.get(candidate.job.user)) is not None:
            # If only its owner's later jobs run, their use keeps this one at the back for ever.
            return candidate.id < earliest
        return self._now >= candidate.due + STARVED_S


class Order:
    """Yields each job that is worth trying once. Every start changes the order of the rest."""

    def __init__(self, snapshot: Snapshot, now: float, gone: Collection[int]) -> None:
        self._snapshot = snapshot
        self._lookahead = min(OWN_LOOKAHEAD, 1 + LOOKAHEAD // max(1, len(snapshot.backlog.users())))
        self._gone = set(gone)
        self._lines = _Lines(snapshot, now)
        self.waiting: dict[int, WaitingJob] = {}  # tried or still to be tried, and not started
        for user in snapshot.backlog.users():
            self._extend(user)

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._lines)

    def note_start(self, job: WaitingJob, gpu_share: float) -> None:
        del self.waiting[job.id]
        self._gone.add(job.id)
        self._lines.note_running(job, gpu_share)
        self._extend(job.user)

    def _extend(self, user: str) -> None:
        for job in self._snapshot.backlog.candidates(user, self._lookahead, self._gone):
            if job.id not in self.waiting:
                self.waiting[job.id] = job
                self._lines.add(candidate_for(job, self._snapshot))


def first_in_order(snapshot: Snapshot, now: float, limit: int) -> Iterator[WaitingJob]:
    """The order in which jobs would start if there were room for all."""
    largest_mib = max([1, *(card.capacity_mib for card in snapshot.cards)])
    lines = _Lines(snapshot, now)
    for user in snapshot.backlog.users():
        for job in snapshot.backlog.first(user, limit):
            lines.add(candidate_for(job, snapshot))
    for candidate in islice(lines, limit):
        resources = candidate.job.resources
        lines.note_running(candidate.job, resources.gpus * (resources.mem_mib or largest_mib) / largest_mib)
        yield candidate.job
