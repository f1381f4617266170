"""A job's record, which only the daemon writes."""

import re
from typing import Annotated, Literal

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.request import ARRAY_PARAMETER, Account, Command, Resources, sweep_variable
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage

ANY_HOST = "any"
UNPOSTED = "(unposted)"
# What Slurm writes for %a outside an array.
_NO_INDEX = "4294967294"


class Route(Record):
    """Of a job that may run on another host than the one where it was submitted."""

    origin: str
    number: int = 0  # how often it has been put in the shared queue
    taken: bool = False  # by this host, to run here
    # Set on a stub, a copy that stands for a job which is elsewhere: a host, ANY_HOST, or UNPOSTED.
    away: str | None = None


class Stop(Record):
    """An order to end an attempt early."""

    reason: Reason
    message: str


class Result(Record):
    state: State
    reason: Reason | None = None
    exit_code: int | None = None  # 128 + N after signal N, as in a shell
    message: str | None = None
    again: Literal["restart", "retry"] | None = None  # queued again: by gpuq's choice, or under --retries
    changed: tuple[int, ...] = ()  # which of the command's watched files had changed by the start


class Attempt(Record):
    gpus: tuple[int, ...]
    capacities_mib: tuple[int, ...]
    reserved_mib: int | None = None  # on each GPU; None for whole cards
    why: str
    boot_id: str
    started_at: float
    ended_at: float | None = None
    stop: Stop | None = None
    notes: tuple[str, ...] = ()  # what happened around it that its owner should know
    usage: Usage = Field(default_factory=Usage)
    result: Result | None = None

    def seconds(self, now: float) -> float:
        return max(0, (self.ended_at or now) - self.started_at)

    @property
    def share(self) -> float:
        """How many GPUs' worth it holds."""
        return sum(min(1, (self.reserved_mib or capacity) / capacity) for capacity in self.capacities_mib)


class Job(Record):
    format: int = FORMAT
    id: int
    name: str
    account: Account
    resources: Resources
    command: Command
    environment: str  # the digest under which it is stored
    variables: dict[str, str] = Field(default_factory=dict)  # added to that environment for this job alone
    submitted_at: float
    queued_at: float  # when it last became free to start
    priority: int = 0
    front: bool = False
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    retries: int = 0
    sweep: int | None = None
    holder: tuple[int, int] | None = None  # of an attached job: the client's pid and start time
    route: Annotated[Route | None, Field(alias="trip")] = None
    state: State = State.QUEUED
    attempts: tuple[Attempt, ...] = ()
    result: Result | None = None
    ended_at: float | None = None

    @property
    def attempt(self) -> Attempt:
        return self.attempts[-1]

    @property
    def attempt_id(self) -> str:
        """Of the attempt that runs, or that waits to."""
        return name_attempt(self.id, len(self.attempts) + self.state.waiting)

    @property
    def log(self) -> str:
        if self.command.output:
            return self._fill(self.command.output)
        return f"{self.command.log_folder}/{self.id}.log"

    @property
    def error_log(self) -> str | None:
        """Where stderr goes, if not to the log."""
        batch = self.command.batch
        path = self._fill(batch.error) if batch and batch.error else None
        return None if path == self.log else path

    @property
    def array_index(self) -> str | None:
        index = self.variables.get(sweep_variable(ARRAY_PARAMETER), "")
        return index if re.fullmatch("[0-9]{1,18}", index) else None

    def _fill(self, path: str) -> str:
        if self.command.batch:
            values = {"j": str(self.id), "A": str(self.sweep or self.id), "a": self.array_index or _NO_INDEX, "%": "%"}
            path = re.sub("%(10|[0-9])?([jAa%])", lambda match: values[match[2]].zfill(int(match[1] or 0)), path)
        return path.replace("{id}", str(self.id))

    @property
    def away(self) -> str | None:
        return self.route.away if self.route else None

    @property
    def roams(self) -> bool:
        """Whether it has yet to find its host."""
        return self.route is not None and not self.route.taken

    def at(self, away: str | None) -> Job:
        assert self.route
        return self.but(route=self.route.but(away=away))

    def ended_as(self, result: Result, at: float) -> Job:
        return self.but(state=result.state, result=result, ended_at=at)

    def with_attempt(self, attempt: Attempt) -> Job:
        return self.but(attempts=(*self.attempts[:-1], attempt))


def name_attempt(job_id: int, number: int) -> str:
    return f"{job_id}-{number}"
