"""Running totals over the jobs and sweeps that have not ended."""

import hashlib
from collections import Counter

from gpuq.models.job import Job
from gpuq.models.request import Grid
from gpuq.models.states import State


def environment_key(uid: int, text: bytes) -> str:
    """By user, so that nobody can test a guess at another's. The size is there for the queue's limit."""
    return f"{uid}-{hashlib.sha256(text).hexdigest()[:32]}-{len(text)}"


def job_bytes(job: Job, grid: Grid | None = None) -> int:
    """Of the parts whose size the submitter chooses."""
    command = job.command
    lists = [command.argv, (command.folder, command.log_folder, command.output or ""), job.variables.values()]
    lists.append([*(file.path for file in command.watched), command.snapshot or ""])
    if command.script:
        lists.append([command.script.path])
    if batch := command.batch:
        lists += [[batch.error or ""], batch.variables.keys(), batch.variables.values()]
    if grid:
        lists += [*grid.parameters.values(), *grid.commands]
    return sum(len(word) + 8 for words in lists for word in words) + 8 * len(job.after + job.after_any)


class QueueCounters:
    def __init__(self) -> None:
        self.states: Counter[tuple[str, State]] = Counter()  # by user
        self._stubs: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.environments: Counter[str] = Counter()  # holds only those in use

    def count(self, job: Job, change: int) -> None:
        if job.away:
            self._stubs[job.account.name] += change
        else:
            self.states[job.account.name, job.state] += change

    def hold(self, job: Job, change: int, grid: Grid | None = None) -> None:
        size = job_bytes(job, grid)
        before = self.environments[job.environment]
        if before + change:
            self.environments[job.environment] = before + change
        else:
            del self.environments[job.environment]
        if not (before and before + change):
            size += int(job.environment.rpartition("-")[2])
        self.bytes[job.account.name] += change * size

    def waiting(self, user: str) -> int:
        return self.states[user, State.QUEUED] + self.states[user, State.HELD] + self._stubs[user]

    def totals(self, user: str | None) -> dict[State, int]:
        totals: Counter[State] = Counter()
        for (owner, state), number in self.states.items():
            if user in (None, owner) and not state.ended:
                totals[state] += number
        return dict(+totals)
