"""Whose job is tried next: users by fair share, and each user's jobs by priority and age."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from gpuq.policy.durations import Guess, duration
from gpuq.policy.fairshare import AHEAD_S, standings
from gpuq.policy.snapshot import Snapshot, Waiting

# How many different requests are tried in order: of all users together, and at most of one.
LOOKAHEAD = 40
OWN_LOOKAHEAD = 24
SHORT_S = 600
SHORT_DISCOUNT = 0.5  # for a short job, only this much of its owner's recent use counts
LONG_S = 1800
GIVE_WAY = 4  # seconds of its place that a long job gives up for each GPU-second past LONG_S
MOST_GIVE_WAY_S = 14 * 86400


class Turn(NamedTuple):
    """Sorts one user's jobs. Ids differ, so the last two fields are never compared."""

    ordinary: bool
    lowness: int
    due: float  # the owner's jobs that come after this time go behind it
    id: int
    job: Waiting
    takes: Guess


def turn_of(job: Waiting, snapshot: Snapshot) -> Turn:
    takes, due = duration(job, snapshot), job.since
    # A generous --time is only a limit, and must not cost a job its place.
    if takes.seconds > LONG_S and takes.founded and not job.resources.time_s:
        due += min(MOST_GIVE_WAY_S, GIVE_WAY * (takes.seconds - LONG_S) * job.resources.gpus)
    return Turn(not job.front, -job.priority, due, job.id, job, takes)


def _rank(turn: Turn, standing: float) -> tuple[bool, float, float, int, str]:
    """Sorts the next jobs of different users."""
    if turn.takes.founded and turn.takes.seconds <= SHORT_S:
        standing *= SHORT_DISCOUNT
    return turn.ordinary, standing, turn.job.since, turn.id, turn.job.user


def _interleave(lines: Mapping[str, list[Turn]], standing: Mapping[str, float]) -> Iterator[Turn]:
    """Empties a heap for each user. The caller may change the line and the standing of the latest turn."""
    users = sorted(_rank(line[0], standing[user]) for user, line in lines.items() if line)
    while users:
        user = heapq.heappop(users)[-1]
        yield heapq.heappop(lines[user])
        if lines[user]:
            heapq.heappush(users, _rank(lines[user][0], standing[user]))


class Order:
    """The jobs worth trying, each once. The order follows what the round starts."""

    def __init__(self, snapshot: Snapshot, gone: Collection[int]) -> None:
        self._snapshot = snapshot
        self._standing = standings(snapshot)
        self._lookahead = min(OWN_LOOKAHEAD, 1 + LOOKAHEAD // max(1, len(snapshot.backlog.users())))
        self._gone = set(gone)
        self.waiting: dict[int, Waiting] = {}  # tried or still to be tried, and not started
        self._lines: dict[str, list[Turn]] = {user: [] for user in snapshot.backlog.users()}
        for user in self._lines:
            self._extend(user)

    def __iter__(self) -> Iterator[Turn]:
        return _interleave(self._lines, self._standing)

    def note_start(self, job: Waiting, cards_worth: float) -> None:
        del self.waiting[job.id]
        self._gone.add(job.id)
        self._standing[job.user] += cards_worth * AHEAD_S
        self._extend(job.user)

    def _extend(self, user: str) -> None:
        for job in self._snapshot.backlog.candidates(user, self._lookahead, self._gone):
            if job.id not in self.waiting:
                self.waiting[job.id] = job
                heapq.heappush(self._lines[user], turn_of(job, self._snapshot))


def first_in_order(snapshot: Snapshot, limit: int) -> Iterator[Waiting]:
    """The order in which jobs would start if each found room in its turn."""
    backlog, standing = snapshot.backlog, standings(snapshot)
    largest_mib = max([1, *(card.capacity_mib for card in snapshot.cards)])
    lines = {
        user: sorted(turn_of(job, snapshot) for job in backlog.first(user, limit)) for user in backlog.users()
    }
    for turn in islice(_interleave(lines, standing), limit):
        resources = turn.job.resources
        standing[turn.job.user] += AHEAD_S * resources.gpus * (resources.mem_mib or largest_mib) / largest_mib
        yield turn.job
