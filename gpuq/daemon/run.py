"""What the daemon knows of one running attempt."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuq.caps.pauses import Order
from gpuq.execution.attempt_files import StageFile
from gpuq.execution.processes import JobProcesses, RamMeter
from gpuq.execution.supervisor import Supervisor
from gpuq.host.accounts import group_names
from gpuq.host.processes import boot_id
from gpuq.models.attempt_files import ControlFile, LaunchFile
from gpuq.models.job import Job
from gpuq.models.usage import Share
from gpuq.scheduler.overuse import Outside
from gpuq.scheduler.snapshot import Pause, RunningJob, Signature

CLOCK_TOLERANCE_S = 60


@dataclass(kw_only=True)
class PauseWatch:
    """What daemon/pauses.py has seen of an attempt. A later daemon finds it all out again."""

    resting_mib: int | None = None
    measured_mib: int = 0  # on its fullest card, in its last pause
    readings: int = 0  # of the driver, since it stopped
    order: Order | None = None  # as last written
    passed_over_until: float = -math.inf
    stopping_since: float | None = None


@dataclass(kw_only=True)
class RunningAttempt:
    job: Job
    signature: Signature
    claim: StageFile
    control: ControlFile
    launch: LaunchFile
    processes: JobProcesses
    supervisor: Supervisor | None = None  # only while it has no worker, so that the daemon supervises it
    # These times are on the monotonic clock.
    started_at: float
    offered_at: float = field(default_factory=time.monotonic)
    sampled_at: float = field(default_factory=time.monotonic)
    crowded_at: float = -math.inf
    outside: Outside | None = None  # when it was placed; None until its first sample
    renumbered: str | None = None  # how its CUDA_VISIBLE_DEVICES went stale, if it has
    overusing_since: float | None = None
    uncapped: dict[int, tuple[str, float]] = field(default_factory=dict)  # by pid: its name, and when first seen
    cuda_checked: bool = False  # since it was slow to use its GPUs
    had_members: bool = False  # in the last sample
    shares: Mapping[int, Share] = field(default_factory=dict)
    capped: Mapping[int, int] = field(default_factory=dict)  # by card, how many of its processes have a cap
    cache_mib: Mapping[int, int] = field(default_factory=dict)  # by card, what it would give back on demand
    keeps_cache: bool = False  # it was asked to, and did not
    follows_allowance: bool = False
    fixed_cap: bool | None = None  # None until it is seen on a GPU
    fills_disk: str | None = None  # in words
    ram: RamMeter = field(default_factory=RamMeter)
    pause: PauseWatch = field(default_factory=PauseWatch)

    @property
    def paused(self) -> bool:
        """Whether it stands still now, with its clock stopped."""
        return self.control.pausing is not None and self.control.pausing.counted_s is not None

    @property
    def stopping(self) -> bool:
        """A worker stops a job at its time limit without a word, and an edit can bring that forward."""
        control = self.control
        counted_s = (control.pausing and control.pausing.counted_s) or time.monotonic()
        run_s = counted_s - self.started_at - control.usage.paused_s
        return bool(self.job.attempt.stop or control.stop) or run_s > (control.time_s or math.inf)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def timed_job(self) -> Job:
        """The job, with its attempt's end corrected if a step of the wall clock has made the attempt look longer."""
        attempt = self.job.attempt
        if attempt.boot_id == boot_id() and attempt.seconds(time.time()) > self.seconds + CLOCK_TOLERANCE_S:
            return self.job.with_attempt(attempt.but(ended_at=attempt.started_at + self.seconds))
        return self.job

    @property
    def orphaned(self) -> bool:
        """Whether it had a worker, which was killed."""
        return self.supervisor is not None and not self.job.holder

    def understands(self, order: str) -> bool:
        """Whether whoever supervises it knows that field of the control file, or that reason for a stop."""
        return bool(self.supervisor or self.job.holder) or order in self.launch.known_orders

    def _pause(self) -> Pause | None:
        if not (pausing := self.control.pausing) or pausing.resumed:
            return None
        began_at = time.time() - (time.monotonic() - pausing.began_s)
        return Pause(for_job=pausing.for_job, held_mib=pausing.held_mib, began_at=began_at)

    def as_running(self, warm_after_s: float) -> RunningJob:
        job, attempt, usage = self.job, self.job.attempt, self.control.usage
        return RunningJob(
            id=job.id,
            user=job.account.name,
            groups=group_names(job.account),
            resources=job.resources,
            signature=self.signature,
            started_at=attempt.started_at,
            gpus=attempt.gpus,
            reserved_mib=attempt.reserved_mib,
            used_mib={card: share.mib for card, share in self.shares.items() if share.mib is not None},
            util={card: share.load for card, share in self.shares.items() if share.load is not None},
            capped=self.capped,
            ram_mib=self.ram.mib,
            steady_s=usage.steady_s,
            warm=usage.steady_s >= warm_after_s,
            peak_mib=usage.peak_mem_mib,
            early_need_mib=None if usage.peak_is_partial(self.seconds) else usage.early_need_mib,
            short=attempt.short,
            sweep=job.sweep,
            stopping=self.stopping,
            need_mib=usage.need_mib,
            resting_mib=self.pause.resting_mib,
            pause=self._pause(),
            paused_s=usage.paused_s,
            paused_by_hand_s=usage.paused_by_hand_s,
            cache_mib={} if self.keeps_cache else self.cache_mib,
            follows_allowance=self.follows_allowance and not self.keeps_cache,
            fixed_cap=bool(self.fixed_cap),
        )
