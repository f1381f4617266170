"""Whose job is tried next: users by fair share, and each user's jobs by priority and age."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from gpuq.scheduler.durations import Guess, duration
from gpuq.scheduler.fairshare import AHEAD_S, standings
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob

# How many different requests are tried in order: of all users together, and at most of one.
LOOKAHEAD = 40
OWN_LOOKAHEAD = 24
SHORT_S = 600
SHORT_DISCOUNT = 0.5  # for a short job, only this much of its owner's recent use counts
LONG_S = 1800
GIVE_WAY = 4  # seconds of its place that a long job gives up for each GPU-second past LONG_S
MOST_GIVE_WAY_S = 14 * 86400
BATCH_S = 60
PATIENCE_S = 3 * 86400
LAST_PATIENCE_S = 14 * 86400

LineKey = tuple[str, bool]  # a user has one line for GPU jobs and one for the rest
Rank = tuple[bool, float, float, int, LineKey]


class Turn(NamedTuple):
    """Sorts one user's jobs. Ids differ, so the last two fields are never compared."""

    ordinary: bool
    lowness: int
    due: float  # the owner's jobs that come after this time go behind it
    minus_mib: int  # within a batch; otherwise 0
    id: int
    job: WaitingJob
    takes: Guess

    def overdue(self, now: float) -> bool:
        return now >= self.due + PATIENCE_S


def turn_of(job: WaitingJob, snapshot: Snapshot) -> Turn:
    takes, due = duration(job, snapshot), job.since
    # A generous --time is only a limit, and must not cost a job its place.
    if takes.seconds > LONG_S and takes.founded and not job.resources.time_s:
        due += min(MOST_GIVE_WAY_S, GIVE_WAY * (takes.seconds - LONG_S) * job.resources.gpus)
    return Turn(not job.front, -job.priority, due, 0, job.id, job, takes)


def line_of(job: WaitingJob | RunningJob) -> LineKey:
    return job.user, job.resources.gpus > 0


class _Lines:
    """A heap of turns for each line, drawn from by fair share."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self._now = now
        self._heaps: defaultdict[LineKey, list[Turn]] = defaultdict(list)
        self._unranked: list[LineKey] = []
        self._batches: dict[Hashable, float] = {}
        # Jobs without GPUs compete for other things, so their lines go by how many of them run now.
        self._standing: defaultdict[LineKey, float] = defaultdict(float)
        self._standing.update({(user, True): use for user, use in standings(snapshot).items()})
        self._earliest_running: dict[str, int] = {}
        for job in snapshot.running:
            self.note_running(job, 0)  # its cards are in the standing already

    def add(self, turn: Turn) -> None:
        key = line_of(turn.job)
        if not self._heaps[key]:
            self._unranked.append(key)
        heapq.heappush(self._heaps[key], self._batched(turn))

    def _batched(self, turn: Turn) -> Turn:
        """Of like jobs submitted together the largest go first, lest they run alone at the end."""
        job = turn.job
        if not job.resources.mem_mib or not turn.takes.founded:
            return turn
        batch = job.user, job.signature.program, job.priority, job.resources.gpus, turn.takes.seconds
        due = self._batches.setdefault(batch, turn.due)
        return turn._replace(due=due, minus_mib=-job.resources.mem_mib) if 0 <= turn.due - due <= BATCH_S else turn

    def note_running(self, job: WaitingJob | RunningJob, cards_worth: float) -> None:
        self._standing[line_of(job)] += AHEAD_S * (cards_worth if job.resources.gpus else 1)
        self._earliest_running[job.user] = min(job.id, self._earliest_running.get(job.user, job.id))

    def __iter__(self) -> Iterator[Turn]:
        """Between turns, the caller may start the latest and add more."""
        ranks: list[Rank] = []
        while True:
            for key in self._unranked:
                heapq.heappush(ranks, self._rank(key))
            self._unranked.clear()
            if not ranks:
                return
            key = heapq.heappop(ranks)[-1]
            turn = heapq.heappop(self._heaps[key])
            if self._heaps[key]:
                self._unranked.append(key)
            yield turn

    def _rank(self, key: LineKey) -> Rank:
        turn, standing = self._heaps[key][0], self._standing[key]
        if turn.takes.founded and turn.takes.seconds <= SHORT_S:
            standing *= SHORT_DISCOUNT
        return turn.ordinary, -1 if self._stranded(turn) else standing, turn.job.since, turn.id, key

    def _stranded(self, turn: Turn) -> bool:
        """Whether fair share has failed the job. It then goes first, but only one of a user's at a time."""
        if not turn.overdue(self._now):
            return False
        if (earliest := self._earliest_running.get(turn.job.user)) is not None:
            # Its owner's later jobs are running, and keep their standing from fading.
            return turn.id < earliest
        return self._now >= turn.due + LAST_PATIENCE_S


class Order:
    """The jobs worth trying, each once. The order follows what the round starts."""

    def __init__(self, snapshot: Snapshot, now: float, gone: Collection[int]) -> None:
        self._snapshot = snapshot
        self._lookahead = min(OWN_LOOKAHEAD, 1 + LOOKAHEAD // max(1, len(snapshot.backlog.users())))
        self._gone = set(gone)
        self._lines = _Lines(snapshot, now)
        self.waiting: dict[int, WaitingJob] = {}  # tried or still to be tried, and not started
        for user in snapshot.backlog.users():
            self._extend(user)

    def __iter__(self) -> Iterator[Turn]:
        return iter(self._lines)

    def note_start(self, job: WaitingJob, cards_worth: float) -> None:
        del self.waiting[job.id]
        self._gone.add(job.id)
        self._lines.note_running(job, cards_worth)
        self._extend(job.user)

    def _extend(self, user: str) -> None:
        for job in self._snapshot.backlog.candidates(user, self._lookahead, self._gone):
            if job.id not in self.waiting:
                self.waiting[job.id] = job
                self._lines.add(turn_of(job, self._snapshot))


def first_in_order(snapshot: Snapshot, now: float, limit: int) -> Iterator[WaitingJob]:
    """The order in which jobs would start if each found room in its turn."""
    largest_mib = max([1, *(card.capacity_mib for card in snapshot.cards)])
    lines = _Lines(snapshot, now)
    for user in snapshot.backlog.users():
        for job in snapshot.backlog.first(user, limit):
            lines.add(turn_of(job, snapshot))
    for turn in islice(lines, limit):
        resources = turn.job.resources
        lines.note_running(turn.job, resources.gpus * (resources.mem_mib or largest_mib) / largest_mib)
        yield turn.job
