"""The scheduler's input (a snapshot of the cards and jobs) and its output (a plan and explanations)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuq.models.request import Resources
from gpuq.models.settings import Scheduling
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.backlog import WaitingJob as WaitingJob
from gpuq.scheduler.estimator import Estimator
from gpuq.scheduler.estimator import Signature as Signature


@dataclass(frozen=True, slots=True, kw_only=True)
class Outsider:
    """A process outside this queue that uses a card, or another queue's reservation."""

    user: str | None  # None where the owner cannot be told
    what: str  # a program's name, or a phrase such as "another gpuq queue"
    pid: int | None
    mib: int
    util: int = 0
    graphics: bool = False  # it only draws, like Xorg, and so has no CUDA context


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    index: int  # gpuq's number for it, which stays the same when the driver renumbers
    uuid: str
    cuda_name: str | None = None  # its index as CUDA counts now, or its UUID where that is in doubt
    name: str
    capacity_mib: int  # 0 if it has never been read
    outsiders: tuple[Outsider, ...] = ()
    one_process: bool = False  # exclusive compute mode: no sharing, with jobs or with outsiders
    distances: Mapping[int, int] = field(default_factory=dict)  # to other cards by index; lower is nearer
    unavailable: str | None = None  # why nothing may start here now, such as "drained: new fan"

    @property
    def locked_by_outsider(self) -> bool:
        return self.one_process and not all(outsider.graphics for outsider in self.outsiders)


@dataclass(frozen=True, slots=True, kw_only=True)
class Pause:
    """A pause that was asked for, and has not yet ended."""

    for_job: int | None  # None if it was asked for by hand, and 0 once that has been released
    held_mib: Mapping[int, int] | None = None  # by card, as the driver shows it; None until the job has stopped
    began_at: float = 0  # a job that started before this is not in its room


@dataclass(frozen=True, slots=True, kw_only=True)
class Booking:
    """GPUs that are kept for one person over a period."""

    id: int
    user: str
    gpus: tuple[int, ...]
    begins_at: float
    ends_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RunningJob:
    id: int
    user: str
    groups: tuple[str, ...] = ()
    resources: Resources
    signature: Signature
    started_at: float
    gpus: tuple[int, ...]
    reserved_mib: int | None  # on each of its GPUs; None for whole cards
    used_mib: Mapping[int, int] = field(default_factory=dict)  # by card, its own or not; absent if unknown
    util: Mapping[int, float] = field(default_factory=dict)  # recent share by card; absent until the job uses the card
    capped: Mapping[int, int] = field(default_factory=dict)  # by card, how many of its processes have a cap
    ram_mib: int = 0  # in use now
    peak_mib: int | None = None  # on one card
    cache_mib: Mapping[int, int] = field(default_factory=dict)  # the part of `used_mib` that it gives back on demand
    steady_s: float = 0  # time at work since its peak last grew
    warm: bool = False  # that time has reached `warm_after`
    early_need_mib: int | None = None  # its need when it first worked steadily
    short: bool = False  # it was started as a short job
    sweep: int | None = None
    need_mib: int | None = None  # the most that it has needed on one card so far, caches left out
    follows_allowance: bool = False  # all its processes on GPUs keep to the limit that the daemon gives them
    fixed_cap: bool = False  # none of them can, as under TensorFlow or with no cap at all
    # What it is expected to hold on each card if paused. None if it cannot be paused now.
    resting_mib: int | None = None
    pause: Pause | None = None
    paused_s: float = 0  # in all, in this attempt, the present pause included
    paused_by_hand_s: float = 0  # of that time; it counts against no limit of the policy
    stopping: bool = False  # it has been told to end, so its room will soon be free


@dataclass(frozen=True, slots=True, kw_only=True)
class RecentUse:
    """Who has had the GPUs lately."""

    at: float = 0
    use: Mapping[str, float] = field(default_factory=dict)  # GPU-seconds by user, fading with age; outside use included
    short_use: Mapping[str, float] = field(default_factory=dict)  # the part of it by short jobs
    # When a long job of each size last started. A size is a number of GPUs, and the MiB on each, rounded down.
    last_starts: Mapping[tuple[int, float], float] = field(default_factory=dict)
    last_short_starts: Mapping[str, float] = field(default_factory=dict)  # by user


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    cards: Sequence[Card]
    running: Sequence[RunningJob]
    backlog: Backlog
    estimator: Estimator
    rules: Scheduling
    cores: int
    ram_mib: int  # host RAM that jobs may have between them: what is available, plus what they hold
    recent: RecentUse = RecentUse()
    cards_elsewhere: Mapping[str, int] = field(default_factory=dict)  # by user: cards in use on other hosts
    paused: str | None = None  # why no job at all may start
    bookings: Sequence[Booking] = ()  # those that have not ended


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    job: int
    gpus: tuple[int, ...]
    reserved_mib: int | None
    why: str  # for `gpuq show`: why these cards and this size
    short: bool = False


@dataclass(slots=True, kw_only=True)
class Plan:
    """What is to be done now. Each mapping is by running job."""

    starts: list[Start] = field(default_factory=list)
    pauses: dict[int, int] = field(default_factory=dict)  # the waiting job that it pauses for
    resumes: list[int] = field(default_factory=list)
    preemptions: dict[int, str] = field(default_factory=dict)  # why
    sizes: dict[int, int] = field(default_factory=dict)  # a smaller reservation for a --mem auto job


@dataclass(frozen=True, slots=True, kw_only=True)
class Explanation:
    """Why a job waits."""

    reason: str  # fits a column of `gpuq status`: 40 characters or so, the specific part first
    holders: tuple[str, ...] = ()  # who holds what, a line for each card that it could use
    starts_at: float | None = None  # an estimate, if the jobs ahead have known durations
    instead: str | None = None  # the options of a smaller request that would start now
