"""What clients are shown, and what --json prints. Times are seconds since the epoch."""

from collections.abc import Callable, Iterable
from itertools import repeat

from pydantic import Field

from gpuq.models.base import Record
from gpuq.models.bookings import BookingView
from gpuq.models.request import Resources
from gpuq.models.states import Reason, State
from gpuq.models.usage import Sample


class JobLine(Record):
    """What any user may know of a job."""

    id: int
    user: str
    name: str
    state: State
    reason: Reason | None = None
    exit_code: int | None = None
    message: str | None = None  # why it waits, or how it ended
    resources: Resources
    gpus: tuple[int, ...] = ()
    reserved_mib: int | None = None
    mem_mib: int | None = None  # in use now, on its fullest card
    peak_mem_mib: int | None = None
    util: int | None = None  # now
    idle_s: float | None = None  # set once it has left its GPUs idle for long
    paused: bool = False  # its state is then "running", and `message` says why
    paused_s: float | None = None  # in all, in its last attempt
    submitted_at: float
    started_at: float | None = None
    ended_at: float | None = None
    attempt: int = 0
    host: str | None = None  # in a lab with several hosts, once one has taken it
    sweep: int | None = None


class JobView(JobLine):
    """All about one job. Only its owner and administrators get its argv, folder and log."""

    mine: bool = False
    elsewhere: bool = False  # it is on another host than the one that was asked
    argv: tuple[str, ...] | None = None
    folder: str | None = None
    log: str | None = None
    error_log: str | None = None  # if a Slurm script keeps stderr apart
    priority: int = 0
    front: bool = False
    retries: int = 0
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    after_failure: tuple[int, ...] = ()
    begin_at: float | None = None
    continuations: int = 0
    signal: str | None = None
    placement: str | None = None
    holders: tuple[str, ...] = ()
    starts_at: float | None = None
    instead: str | None = None
    framework: str | None = None
    framework_peak_mib: int | None = None
    mean_util: float | None = None
    peak_ram_mib: int | None = None
    cpu_s: float | None = None
    gpu_hours: float | None = None
    advice: str | None = None
    notes: tuple[str, ...] = ()
    earlier: tuple[str, ...] = ()  # how each earlier attempt ended


class SweepView(Record):
    id: int
    user: str
    name: str
    state: State
    message: str | None = None
    resources: Resources
    size: int
    counts: dict[State, int]
    max_running: int | None = None
    submitted_at: float
    ended_at: float | None = None


class Member(Record):
    """One job of a sweep, in brief."""

    id: int
    state: State
    reason: Reason | None = None
    exit_code: int | None = None
    peak_mem_mib: int | None = None
    run_s: float | None = None
    values: str = ""  # or its command, if they differ in that; only for its owner and administrators


class Members(Record):
    jobs: tuple[Member, ...]


class Shown(Record):
    """The answer about one id, which names either a job or a sweep."""

    job: JobView | None = None
    sweep: SweepView | None = None

    @property
    def subject(self) -> JobView | SweepView:
        subject = self.job or self.sweep
        assert subject
        return subject


class OutsiderView(Record):
    user: str | None = None
    what: str
    pid: int | None = None
    mib: int


class Holding(Record):
    """One job's part of one card."""

    job: int
    user: str
    used_mib: int
    reserved_mib: int  # or what it uses, if that is more


class GpuView(Record):
    host: str | None = None  # in a lab with several hosts
    index: int
    uuid: str
    name: str
    capacity_mib: int
    used_mib: int  # by gpuq's jobs
    reserved_mib: int  # promised to them, in use or not
    outside_mib: int
    room_mib: int
    util: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    jobs: tuple[int, ...] = ()
    holdings: tuple[Holding, ...] = ()
    outsiders: tuple[OutsiderView, ...] = ()
    unavailable: str | None = None

    @property
    def taken_mib(self) -> int:
        """In use by anyone."""
        return self.used_mib + self.outside_mib


class HostView(Record):
    name: str
    here: bool = False  # the host that was asked
    silence: str | None = None  # such as "unreachable for 5m"
    # Its jobs that run or wait, and those that it has put in the shared queue: each job counts for one host.
    counts: dict[State, int] = Field(default_factory=dict)


class Status(Record):
    now: float
    gpus: tuple[GpuView, ...]
    jobs: tuple[JobLine, ...]  # running, then the first that wait, then the last that ended
    sweeps: tuple[SweepView, ...] = ()
    counts: dict[State, int] = Field(default_factory=dict)  # of all jobs that run or wait, listed or not
    notices: tuple[str, ...] = ()
    bookings: tuple[BookingView, ...] = ()  # those that have not ended, the earliest first
    hosts: tuple[HostView, ...] = ()  # in a lab with several hosts

    @property
    def here(self) -> HostView | None:
        return next((host for host in self.hosts if host.here), None)

    def gpus_of(self, host: HostView | None) -> list[GpuView]:
        return [gpu for gpu in self.gpus if not host or gpu.host == host.name]

    @property
    def waiting(self) -> int:
        return sum(number for state, number in self.counts.items() if state.waiting)

    @property
    def waiting_singly(self) -> int:
        """How many waiting jobs belong to none of the listed sweeps."""
        return self.waiting - sum(n for sweep in self.sweeps for state, n in sweep.counts.items() if state.waiting)


class Alike(Record):
    """Waiting jobs whose lines differ only in id, name and age. Most of a long queue is sent this way."""

    line: JobLine  # of any one of them
    ids: tuple[int, ...]
    names: tuple[str, ...]
    submitted_at: tuple[float, ...]

    @classmethod
    def alone(cls, line: JobLine) -> Alike:
        return cls(line=line, ids=(line.id,), names=(line.name,), submitted_at=(line.submitted_at,))


def in_order[Shared](
    groups: Iterable[Alike], listed: Status, describe: Callable[[JobLine], Shared]
) -> list[tuple[int, str, float, Shared]]:
    """The id, name, time and shared description of each job that the status leaves out, oldest first."""
    rows: dict[int, tuple[int, str, float, Shared]] = {}
    for group in groups:
        each = zip(group.ids, group.names, group.submitted_at, repeat(describe(group.line)))
        rows.update(zip(group.ids, each, strict=True))
    for job in listed.jobs:
        rows.pop(job.id, None)
    return [rows[job_id] for job_id in sorted(rows)]


class Lines(Record):
    """One page of waiting jobs. Exactly one of the fields is set."""

    jobs: tuple[JobLine, ...] | None = None
    alike: Alike | None = None


class Samples(Record):
    job: JobLine
    rows: tuple[Sample, ...]


class Fit(Record):
    """Whether a request could start now."""

    fits: bool
    gpus: tuple[int, ...] = ()
    message: str
