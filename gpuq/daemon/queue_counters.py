"""How many open jobs each user has, and how many bytes they take, for the status and the limits."""

import hashlib
from collections import Counter
from collections.abc import Collection
from itertools import chain

from gpuq.models.job import Job, Stub
from gpuq.models.packed import PackedJob
from gpuq.models.request import Grid
from gpuq.models.states import State


def environment_key(uid: int, text: bytes) -> str:
    """The key has the uid, so that nobody can test a guess at another's environment, and the size, for limits."""
    return f"{uid}-{hashlib.sha256(text).hexdigest()[:32]}-{len(text)}"


def job_bytes(job: Job, grid: Grid | None = None) -> int:
    """The size of the parts of a job that its submitter can make large."""
    command = job.command
    lists = [command.argv, (command.folder, command.log_folder, command.output or ""), job.variables.values()]
    lists.append([*(file.path for file in command.watched), command.snapshot or ""])
    if command.script:
        lists.append([command.script.path])
    if batch := command.batch:
        lists += [[batch.error or ""], batch.variables.keys(), batch.variables.values()]
    if grid:
        lists += [*grid.parameters.values(), *grid.commands]
    return sum(map(_words_bytes, lists)) + 8 * len(job.needs)


def _words_bytes(words: Collection[str]) -> int:
    return sum(map(len, words)) + 8 * len(words)


class QueueCounters:
    def __init__(self) -> None:
        self.states: Counter[tuple[str, State]] = Counter()  # by user
        self._stubs: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.environments: Counter[str] = Counter()  # holds only those in use

    def count(self, job: Job | Stub, change: int) -> None:
        if isinstance(job, Stub):
            self._stubs[job.record.account.name] += change
        else:
            self.states[job.account.name, job.state] += change

    def count_bytes(self, job: Job, change: int, grid: Grid | None = None) -> None:
        """An environment counts once, however many jobs share it."""
        size = job_bytes(job, grid)
        before = self.environments[job.environment]
        if before + change:
            self.environments[job.environment] = before + change
        else:
            del self.environments[job.environment]
        if not (before and before + change):
            size += int(job.environment.rpartition("-")[2])
        self.bytes[job.account.name] += change * size

    def count_alike(self, like: Job, jobs: Collection[PackedJob]) -> None:
        """Does `count` and `count_bytes` for each, once `like` itself is counted."""
        self.count(like, len(jobs))
        self.environments[like.environment] += len(jobs)
        shared_bytes = job_bytes(like) - _words_bytes(like.command.argv)
        words = list(chain.from_iterable(job.argv for job in jobs))
        self.bytes[like.account.name] += len(jobs) * shared_bytes + _words_bytes(words)

    def waiting(self, user: str) -> int:
        return self.states[user, State.QUEUED] + self.states[user, State.HELD] + self._stubs[user]

    def totals(self, user: str | None) -> dict[State, int]:
        totals: Counter[State] = Counter()
        for (owner, state), number in self.states.items():
            if user in (None, owner) and not state.ended:
                totals[state] += number
        return dict(+totals)
