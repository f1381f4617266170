"""What clients are shown, and what --json prints. Times are seconds since the epoch."""

from collections.abc import Callable, Iterable
from itertools import chain, filterfalse, repeat
from math import inf
from operator import itemgetter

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
    peak_mem_mib: int | None = None  # of its latest attempt
    peak_partial: bool = False  # part of that attempt was not watched, so the real peak may be higher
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
    place: int | None = None  # in line, from 1, while it is free to start


class AttemptView(Record):
    number: int
    started_at: float
    ended_at: float | None = None
    gpus: tuple[int, ...] = ()
    reserved_mib: int | None = None
    peak_mem_mib: int | None = None
    peak_partial: bool = False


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
    attempts: tuple[AttemptView, ...] = ()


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
    place: int | None = None  # of its first waiting job
    submitted_at: float
    ended_at: float | None = None


class Member(Record):
    """One job of a sweep, in brief."""

    id: int
    state: State
    reason: Reason | None = None
    exit_code: int | None = None
    peak_mem_mib: int | None = None
    peak_partial: bool = False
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
    mib: int | None = None


class Holding(Record):
    """One job's part of one card."""

    job: int
    user: str
    used_mib: int | None = None
    reserved_mib: int  # or what it uses, if that is more
    stray: bool = False  # the job was not given this card
    paused: bool = False  # then `reserved_mib` is what it still holds


class GpuView(Record):
    """A figure that is not known is None."""

    host: str | None = None  # in a lab with several hosts
    index: int
    uuid: str
    name: str
    capacity_mib: int  # 0 if it has never been read
    taken_mib: int | None = None  # in use by anyone
    used_mib: int | None = None  # by gpuq's jobs
    reserved_mib: int | None = None  # promised to them, in use or not
    outside_mib: int | None = None
    room_mib: int | None = None
    kept_for: int | None = None  # a waiting job, for which later ones must leave that room
    booked_by: str | None = None  # now
    util: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    jobs: tuple[int, ...] = ()
    holdings: tuple[Holding, ...] = ()
    outsiders: tuple[OutsiderView, ...] = ()
    unavailable: str | None = None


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
    """Waiting jobs whose lines differ only in id, name, age and place. Most of a long queue is sent this way."""

    line: JobLine  # of any one of them
    ids: tuple[int, ...]
    names: tuple[str, ...]
    submitted_at: tuple[float, ...]
    places: tuple[int | None, ...] = ()

    @classmethod
    def alone(cls, line: JobLine) -> Alike:
        return cls(
            line=line, ids=(line.id,), names=(line.name,), submitted_at=(line.submitted_at,), places=(line.place,)
        )


def line_order(line: JobLine) -> tuple[float, int]:
    """Sorts waiting jobs by their place in line, and then those that have none, the oldest first."""
    return line.place or inf, line.id


def in_order[Shared](
    groups: Iterable[Alike], listed: Status, describe: Callable[[JobLine], Shared]
) -> list[tuple[int | None, int, str, float, Shared]]:
    """The place, id, name, time and shared description of each waiting job in either, in `line_order`."""
    rows: dict[int, tuple[int | None, int, str, float, Shared]] = {}
    for group in chain(groups, (Alike.alone(job) for job in listed.jobs if job.state.waiting)):
        places = group.places or repeat(None)
        each = zip(places, group.ids, group.names, group.submitted_at, repeat(describe(group.line)))
        rows.update(zip(group.ids, each, strict=True))
    for job in listed.jobs:
        if not job.state.waiting:
            rows.pop(job.id, None)
    placed = sorted(filter(itemgetter(0), rows.values()), key=itemgetter(0))
    return placed + sorted(filterfalse(itemgetter(0), rows.values()), key=itemgetter(1))


class Lines(Record):
    """One page of waiting jobs. Exactly one of the fields is set."""

    jobs: tuple[JobLine, ...] | None = None
    alike: Alike | None = None


class Samples(Record):
    job: JobLine
    attempts: tuple[AttemptView, ...] = ()
    rows: tuple[Sample, ...]


class Fit(Record):
    """Whether a request could start now."""

    fits: bool
    gpus: tuple[int, ...] = ()
    message: str
