"""A job's record, which only the daemon writes."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.request import ARRAY_PARAMETER, Account, Command, Resources, sweep_variable
from gpuq.models.spec import JobOptions
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage

ANY_HOST = "any"
UNPOSTED = "(unposted)"  # the place of a job that has left its host, and is not yet in the shared queue
# What Slurm writes for %a outside an array.
_NO_INDEX = "4294967294"


class Route(Record):
    """How a job travels, if it may run on another host than the one where it was submitted."""

    origin: str  # the host where it was submitted
    number: int = 0  # how often it has been put in the shared queue
    taken: bool = False  # this host has taken it, and will run it
    away: str | None = None  # set only in the record of a `Stub`, to its place


class Stop(Record):
    """An order to end an attempt early."""

    reason: Reason
    message: str


class Result(Record):
    state: State
    reason: Reason | None = None
    exit_code: int | None = None  # 128 + N after signal N, as in a shell
    message: str | None = None
    # Queued again: by gpuq's choice, under --retries, to wait for what was out of reach, after a preemption or
    # `gpuq requeue`, or under --continuations. With "hold" it is a restart that waits for its owner's word.
    again: Literal["restart", "retry", "wait", "requeue", "continue", "hold"] | None = None
    changed: tuple[int, ...] = ()  # which of the command's watched files had changed by the start


class Trouble(Record):
    """What keeps a job from starting, and may pass."""

    since: float
    message: str


class Attempt(Record):
    gpus: tuple[int, ...]
    capacities_mib: tuple[int, ...]
    reserved_mib: int | None = None  # on each GPU; None for whole cards
    suitable_mib: tuple[int, int] | None = None  # the smallest and the largest cards that it could have had
    why: str
    short: bool = False  # it was started as a short job, perhaps in the room of a paused one
    boot_id: str
    started_at: float
    ended_at: float | None = None
    stop: Stop | None = None
    notes: tuple[str, ...] = ()  # what happened around it that its owner should know
    usage: Usage = Field(default_factory=Usage)
    result: Result | None = None

    def seconds(self, now: float) -> float:
        return max(0, (self.ended_at or now) - self.started_at)

    def peak_is_partial(self, now: float) -> bool:
        return self.usage.peak_is_partial(self.seconds(now))

    def run_s(self, now: float) -> float:
        """Its time without its pauses, which is what is charged and learned."""
        return max(0, self.seconds(now) - self.usage.paused_s)

    @property
    def share(self) -> float:
        """How many GPUs it holds, counting a part of a card as a fraction."""
        return sum(min(1, (self.reserved_mib or capacity) / capacity) for capacity in self.capacities_mib)

    @property
    def held(self) -> bool:
        """Whether it has ended, and the next attempt was left to its owner's word."""
        return self.result is not None and self.result.again == "hold"

    @property
    def interrupted(self) -> bool:
        """Whether it has ended, and left the rest of its work to the next attempt."""
        return self.result is not None and self.result.again in ("requeue", "continue")


class Dropped(Record):
    """The sums of a job's oldest interrupted attempts, which are left out so that its record stays small."""

    attempts: int = 0
    continuations: int = 0
    seconds: float = 0
    gpu_s: float = 0


NONE_DROPPED = Dropped.model_construct()


class Job(JobOptions):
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
    rerun_of: int | None = None  # of a rerun, the id of the job's first run
    retries: int = 0
    sweep: int | None = None
    holder: tuple[int, int] | None = None  # of an attached job: the client's pid and start time
    route: Annotated[Route | None, Field(alias="trip")] = None
    state: State = State.QUEUED
    held_by: str | None = None  # an administrator, whose hold the owner cannot release
    trouble: Trouble | None = None
    attempts: tuple[Attempt, ...] = ()
    dropped: Dropped | None = None
    result: Result | None = None
    ended_at: float | None = None

    @property
    def attempt(self) -> Attempt:
        return self.attempts[-1]

    @property
    def attempt_number(self) -> int:
        """How many attempts have started."""
        return len(self.attempts) + (self.dropped or NONE_DROPPED).attempts

    @property
    def free_at(self) -> float:
        """When its wait for room began, or will begin."""
        return max(self.queued_at, self.begin_at or 0)

    @property
    def needs(self) -> tuple[int, ...]:
        """The jobs that it was told to wait for."""
        return self.after + self.after_any + self.after_failure

    @property
    def attempt_id(self) -> str:
        """The id of the running attempt, or of the next one if the job waits."""
        return name_attempt(self.id, self.attempt_number + self.state.waiting)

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
    def may_restart(self) -> bool:
        """Whether gpuq may run it again unasked. Only its client can start an attached job."""
        return not self.holder and not (self.command.batch and self.command.batch.no_requeue)

    @property
    def needs_host(self) -> bool:
        """Whether it goes through the shared queue, and no host has taken it yet."""
        return self.route is not None and not self.route.taken

    def ended_as(self, result: Result, at: float) -> Job:
        return self.but(state=result.state, result=result, ended_at=at)

    def with_attempt(self, attempt: Attempt) -> Job:
        return self.but(attempts=(*self.attempts[:-1], attempt))


@dataclass(frozen=True, slots=True)
class Stub:
    """Stands in for a job that is not on this host, so that its sweep and its dependents can wait for it."""

    record: Job  # what is stored: the job as it was when it left, until it ends
    route: Route
    place: str  # a host's name, ANY_HOST for the shared queue, or UNPOSTED

    @property
    def id(self) -> int:
        return self.record.id

    @property
    def state(self) -> State:
        """A host takes a job only in order to start it."""
        return self.record.state if self.record.ended_at or self.place in (ANY_HOST, UNPOSTED) else State.RUNNING

    def record_at(self, place: str | None) -> Job:
        return self.record.but(route=self.route.but(away=place))


def job_or_stub(record: Job) -> Job | Stub:
    """Both are stored as a `Job`, and the route tells them apart."""
    return Stub(record, record.route, record.route.away) if record.route and record.route.away else record


def name_attempt(job_id: int, number: int) -> str:
    return f"{job_id}-{number}"
