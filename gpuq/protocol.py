"""What clients and the daemon say to each other over the Unix socket.

A frame is a header, a label and a JSON body. A client sends one frame, labelled with its request's class.
The daemon answers with any number of `Reply` frames, then `Done` or an error.
"""

import socket
import struct
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.request import Command, Grid, Resources
from gpuq.models.search import Criteria
from gpuq.models.spec import Id, JobOptions, JobSpec, Name, Seconds
from gpuq.models.states import State
from gpuq.models.usage import FrameworkPeak
from gpuq.units import MAX_IDS

HEADER = struct.Struct("!HBI")  # format, label length, body length
NOTHING_TO_CANCEL = "There is no job to cancel."
OTHER_VERSION = "The daemon is of another gpuq version: run `gpuq daemon restart`, or use the gpuq that it runs."
MAX_LISTED = 200
MAX_OFFSET = 1_000_000

Ids = Annotated[tuple[Id, ...], Field(max_length=MAX_IDS)]


class Answer(StrEnum):
    REPLY = "Reply"
    DONE = "Done"
    REFUSED = "Refused"
    UNAVAILABLE = "Unavailable"
    STOPPING = "Stopping"


def frame(label: str, body: bytes = b"") -> bytes:
    return HEADER.pack(FORMAT, len(label), len(body)) + label.encode() + body


def peer_of(connection: socket.socket) -> tuple[int, int, int]:
    """The pid, uid and gid of the process at the other end, as the kernel reports them."""
    layout = struct.Struct("iII")
    return layout.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size))


class Message(Record):
    text: str
    option: str | None = None  # the option at fault, if this is a refusal


class Submit(JobOptions):
    resources: Resources
    whole: bool = False  # --mem whole, which overrides the default_mem setting
    command: Command
    environment: dict[str, str]
    grid: Grid | None = None
    max_running: Annotated[int, Field(ge=1)] | None = None
    held: bool = False
    dry_run: bool = False

    @classmethod
    def from_spec(cls, spec: JobSpec, command: Command, environment: dict[str, str]) -> Submit:
        return cls(
            **spec.given(JobOptions),
            resources=Resources().amended(spec),
            whole=spec.mem == "whole",
            max_running=spec.max_running,
            held=bool(spec.hold),
            command=command,
            environment=environment,
        )


class Submitted(Record):
    id: int | None = None  # None after a dry run
    state: State | None = None
    size: int | None = None  # of a sweep
    gpus: tuple[int, ...] | None = None  # if it has started
    host: str | None = None  # in a lab with several hosts, once one has taken the job
    message: str | None = None  # what it waits for, or how it ended
    instead: str | None = None  # the options with which it would start now
    log: str | None = None
    snapshot: str | None = None
    # After `rerun --dependents`: the reruns of the jobs behind it, by their old ids, and why any were left out.
    dependents: dict[int, Submitted] = Field(default_factory=dict)
    left_out: tuple[str, ...] = ()


class Amendment(JobSpec):
    """The options to change. Those that are not given stay as they are."""

    front: bool | None = None


class Edit(Record):
    id: Id
    amendment: Amendment


class Rerun(Record):
    id: Id
    amendment: Amendment
    failed_only: bool = False
    no_after: bool = False  # drop the job's dependencies
    dependents: bool = False  # also rerun the jobs that were cancelled behind it
    environment: dict[str, str]  # the caller's, for when the job's own has been erased


class Cancel(Record):
    ids: Ids = ()
    all_mine: bool = False
    all_of: str | None = None  # a user's name
    signal: Annotated[int, Field(ge=1, le=64)] | None = None  # only this is sent, and only SIGKILL also cancels
    steps_only: bool = False  # of a Slurm script, only what srun has started gets the signal


class Hold(Record):
    ids: Ids


class Pause(Record):
    ids: Ids


class Release(Record):
    ids: Ids


class Requeue(Record):
    ids: Ids


class Viewing(Record):
    public: bool = False  # answer as if to a user who owns nothing and administers nothing


class Show(Viewing):
    id: Id | None = None  # None for the caller's latest
    brief: bool = False  # with no estimate of its start, which takes time


class Wait(Record):
    """Answered with a `Shown` now, as things change, and last when it has ended."""

    id: Id | None = None


class Look(Viewing):
    """Answered with a `Status`."""

    waiting: Annotated[int, Field(ge=0, le=MAX_LISTED)] = 10
    ended: Annotated[int, Field(ge=0, le=MAX_LISTED)] = 5
    everyone: bool = False  # also list each user's first waiting job, however far back it is
    user: str | None = None


class ListWaiting(Record):
    """Answered with pages of `Lines`."""

    user: str | None = None


class ListMembers(Record):
    """Answered with pages of `Members`: a sweep's jobs in order, or the `first` few, led by those that failed."""

    id: Id
    first: Annotated[int, Field(ge=1, le=MAX_LISTED)] | None = None


class Search(Viewing):
    """Answered with `Found`. A page begins `offset` jobs down the list, or more quickly at the ids below `before`."""

    criteria: Criteria = Field(default_factory=Criteria)
    limit: Annotated[int, Field(ge=0, le=2 * MAX_OFFSET)] = 50  # at most MAX_LISTED, unless `ids_only`
    offset: Annotated[int, Field(ge=0, le=MAX_OFFSET)] = 0
    before: Id | None = None
    ids_only: bool = False


class ReadSamples(Viewing):
    """Answered with pages of `Samples`: all that are kept, or about `rows` of them."""

    id: Id | None = None
    rows: Annotated[int, Field(ge=1)] | None = None


class ReadReport(Record):
    """Answered with a `Report`."""

    last_s: Seconds
    user: str | None = None


class ReadTotals(Record):
    """Answered with `Totals`."""


class ReadIntervals(Record):
    """Answered with `AllocationIntervals`."""

    last_s: Annotated[Seconds, Field(ge=1)]
    until: Annotated[float, Field(gt=0, le=2**40)] | None = None  # None for now


class ReadGpuSamples(Record):
    """Answered with `GpuSamples`."""

    after: float = 0


class Attach(Record):
    """Sent by the client of an attached job once the job has started. Answered with its `LaunchFile`."""

    id: Id


class Detach(Record):
    """Sent by the client of an attached job when its command ends or it releases the GPUs. Answered with a `Shown`."""

    id: Id
    code: Annotated[int, Field(ge=-64, le=255)] = 0  # negative after a signal
    framework: FrameworkPeak | None = None
    error: Annotated[str, Field(max_length=4096)] = ""  # what its processes reported, since it has no log


class Adopt(Record):
    """Answered with a `Shown`."""

    process: tuple[Annotated[int, Field(ge=1)], int]  # its pid and start time
    job: Submit


class Check(Record):
    resources: Resources


class Drain(Record):
    gpus: Annotated[tuple[int, ...], Field(max_length=64)] = ()  # empty for the whole machine
    reason: Name | None = None


class Resume(Record):
    gpus: Annotated[tuple[int, ...], Field(max_length=64)] = ()


class Retire(Record):
    host: Name


class Shutdown(Record):
    pass
