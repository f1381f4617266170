"""The waiting jobs, indexed so that planning costs the same however many there are."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from gpuq.models.request import Resources
from gpuq.scheduler.estimator import Signature


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitingJob:
    """A job that may start: not held, and with its dependencies met."""

    id: int
    user: str
    groups: tuple[str, ...] = ()
    resources: Resources
    signature: Signature
    since: float  # when it became free to start
    priority: int = 0  # higher goes first, among its user's own jobs
    front: bool = False  # goes before everyone's: moved by an administrator, or crowded off its card
    sweep: int | None = None
    max_running: int | None = None  # of its sweep
    failed_at_mib: int | None = None  # an automatic size at which it has already run out of memory
    restarts: int = 0  # how often gpuq itself has restarted it
    may_guess: bool = True  # whether earlier runs can make it a short job; only one that can be queued again qualifies


SortKey = tuple[bool, bool, int, int]


def _sort_key(job: WaitingJob) -> SortKey:
    """Sorts one user's jobs into the order that they asked for."""
    return not job.front, bool(job.resources.preemptible), -job.priority, job.id


def request_key(job: WaitingJob) -> Hashable:
    """Equal for jobs that need the same resources. If the first of them cannot start, none can."""
    sweep = job.sweep if job.max_running else None
    # The values hash and compare several times faster than the model that holds them.
    return *vars(job.resources).values(), job.signature.program, job.groups, sweep, job.failed_at_mib


def _size(job: WaitingJob) -> float:
    return 0 if job.resources.auto_mem or not job.resources.gpus else job.resources.mem_mib or math.inf


def _discard(ordered: list[Any], start: tuple[Any, ...]) -> None:
    del ordered[bisect_left(ordered, start)]


# One user's jobs with the same request key, in order.
Line = list[SortKey]
JobById = Callable[[int], WaitingJob]


class _Lines:
    """One user's jobs, in a line for each different request."""

    def __init__(self, job_by_id: JobById) -> None:
        self._job_by_id = job_by_id
        self.keys: list[SortKey] = []  # of all the jobs, in order
        self.by_request: dict[Hashable, Line] = {}
        self.in_order: list[tuple[SortKey, Line]] = []
        self.by_size: dict[int, list[tuple[float, SortKey, Line]]] = {}  # for each GPU count
        self.by_time: list[tuple[float, SortKey, Line]] = []

    def add(self, job: WaitingJob) -> None:
        line = self.by_request.setdefault(request_key(job), [])
        insort(self.keys, key := _sort_key(job))
        if line and line[0] < key:
            insort(line, key)
            return
        if line:
            self._unlist(line)
        line.insert(0, key)
        self._list(line)

    def remove(self, job: WaitingJob) -> None:
        key = request_key(job)
        line = self.by_request[key]
        self._unlist(line)
        _discard(line, _sort_key(job))
        _discard(self.keys, _sort_key(job))
        if line:
            self._list(line)
        else:
            del self.by_request[key]

    def _list(self, line: Line) -> None:
        first, job = line[0], self._job_by_id(line[0][-1])
        insort(self.in_order, (first, line))
        insort(self.by_size.setdefault(job.resources.gpus, []), (_size(job), first, line))
        insort(self.by_time, (job.resources.time_s or math.inf, first, line))

    def _unlist(self, line: Line) -> None:
        first, job = line[0], self._job_by_id(line[0][-1])
        _discard(self.in_order, (first,))
        _discard(self.by_time, (job.resources.time_s or math.inf, first))
        _discard(self.by_size[job.resources.gpus], (_size(job), first))
        if not self.by_size[job.resources.gpus]:
            del self.by_size[job.resources.gpus]


def _heads(lines: Iterable[tuple[Any, ...]], without: Container[int]) -> Iterator[int]:
    for listed in lines:
        for key in listed[-1]:
            if key[-1] not in without:
                yield key[-1]
                break


class Backlog:
    def __init__(self) -> None:
        # Most of a long queue is never looked at, so a function can stand in for a job until it is.
        self._jobs: dict[int, WaitingJob | JobById] = {}
        self._lines: dict[str, _Lines] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, job_id: int) -> WaitingJob:
        if not isinstance(job := self._jobs[job_id], WaitingJob):
            job = self._jobs[job_id] = job(job_id)
        return job

    def get(self, job_id: int) -> WaitingJob | None:
        return self[job_id] if job_id in self._jobs else None

    def add(self, job: WaitingJob, build: JobById | None = None) -> None:
        """`build` is kept in place of the job, and must give an equal one until that is removed."""
        self.remove(job.id)
        self._jobs[job.id] = build or job
        if job.user not in self._lines:
            self._lines[job.user] = _Lines(self.__getitem__)
        self._lines[job.user].add(job)

    def add_alike(self, groups: Iterable[tuple[WaitingJob, Sequence[int], JobById]]) -> None:
        """Each group is a job that is here, and new, higher ids that have its request key and its rank."""
        grown = {}
        for like, ids, build in groups:
            self._jobs |= dict.fromkeys(ids, build)
            lines, (behind, preemptible, rank, _) = self._lines[like.user], _sort_key(like)
            keys = [(behind, preemptible, rank, job_id) for job_id in ids]
            for ordered in (lines.keys, lines.by_request[request_key(like)]):
                ordered += keys
                grown[id(ordered)] = ordered
        for ordered in grown.values():
            ordered.sort()

    def remove(self, job_id: int) -> None:
        if job := self.get(job_id):
            lines = self._lines[job.user]
            lines.remove(job)
            del self._jobs[job_id]
            if not lines.in_order:
                del self._lines[job.user]

    def users(self) -> Collection[str]:
        return self._lines.keys()

    def least_sizes(self) -> Iterator[tuple[int, float]]:
        """For each user and GPU count, that count and the least memory that a job might need on each."""
        for lines in self._lines.values():
            for gpus, ascending in lines.by_size.items():
                yield gpus, ascending[0][0]

    def candidates(self, user: str, lookahead: int, without: Container[int]) -> Collection[WaitingJob]:
        """The user's jobs to try: the heads of their first `lookahead` lines, the smallest job for each GPU count, and
        the shortest.

        The last two are included so that they do not wait behind many requests that cannot start.
        """
        lines = self._lines[user]
        found = dict.fromkeys(islice(_heads(lines.in_order, without), lookahead))
        if len(lines.in_order) > lookahead:
            for ascending in (*lines.by_size.values(), lines.by_time):
                found |= dict.fromkeys(islice(_heads(ascending, without), 1))
        return [self[job_id] for job_id in found]

    def sort_key(self, job_id: int) -> SortKey:
        return _sort_key(self[job_id])

    def sort_keys(self, user: str) -> list[SortKey]:
        """Of all the user's jobs, in order. Each ends with the job's id."""
        return self._lines[user].keys

    def first_alike(self, job: WaitingJob) -> WaitingJob:
        return self[self._lines[job.user].by_request[request_key(job)][0][-1]]

    def lines(self, user: str) -> list[list[int]]:
        """The ids of the user's jobs, in order, in a line for each different request."""
        lines = self._lines[user].by_request.values() if user in self._lines else ()
        return [[key[-1] for key in line] for line in lines]

    def first(self, user: str, limit: int) -> list[WaitingJob]:
        """The user's first jobs, in order."""
        lines = [line for _, line in self._lines[user].in_order[:limit]]
        return [self[key[-1]] for key in islice(heapq.merge(*lines), limit)]
