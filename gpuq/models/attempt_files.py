"""What the daemon and a worker tell each other about an attempt."""

import secrets

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.job import Job, Result, Stop
from gpuq.models.states import Reason
from gpuq.models.usage import Usage

# What a worker of the first release reads in a control file. A worker keeps its code through an upgrade.
_FIRST_ORDERS = ("time_s", "retries", "stop", "usage", "notes", "crowded_by", "gpu_fault", "examined", "idle")
_FIRST_REASONS = ("cancelled", "timeout", "over-reservation")
# What a pause is for, once the pause by hand is over and it waits only for its room.
RELEASED = 0


class LaunchFile(Record):
    format: int = FORMAT
    job: Job
    grace_s: float
    context_mib: int  # what to leave to the CUDA context until it is measured
    uuids: tuple[str, ...] = ()  # of its GPUs
    cuda_names: tuple[str, ...] = ()  # of its GPUs, for CUDA_VISIBLE_DEVICES
    preload: str | None = None  # the library that keeps the start-up hook
    allowance_file: str | None = None  # of a --mem auto job: how far it may grow
    log_limit_mib: int | None = None
    may_wait: bool = False  # if its folder, program or log is out of reach; otherwise it fails
    started_monotonic_s: float | None = None
    # The control file's fields, and the reasons for a stop, that the worker of this attempt knows.
    known_orders: tuple[str, ...] = (*_FIRST_ORDERS, *_FIRST_REASONS)
    # Where its processes report their memory. Whoever starts the job makes it, as the job's owner.
    peaks_folder: str = Field(default_factory=lambda: f"/tmp/gpuq-peaks-{secrets.token_hex(8)}")
    pause_file: str | None = None  # where its processes look for an order to pause


class Pausing(Record):
    """A pause, from the order until the job has gone on. Times are on the monotonic clock."""

    for_job: int | None = None  # None if it is by hand
    by: str | None = None  # an administrator, whose pause the owner cannot release
    began_s: float
    asked_s: float  # later than that if it woke, and must stop again
    counted_s: float | None = None  # once it has stopped: `Usage.paused_s` counts up to then
    pids: tuple[int, ...] = ()  # the processes that stopped
    held_mib: dict[int, int] | None = None  # by card, from a reading taken after they had stopped
    resumed: bool = False

    @property
    def words(self) -> str:
        if self.resumed or self.for_job == RELEASED:
            return "paused until its room is free"
        return f"paused for job {self.for_job}" if self.for_job else f"paused by {self.by or 'its owner'}"


class ControlFile(Record):
    """The daemon's orders to the worker, and what a later daemon must know of the running attempt."""

    format: int = FORMAT
    time_s: float | None = None
    retries: int | None = None  # once they have been edited
    reserved_mib: int | None = None  # as it is now, since that of a --mem auto job can be cut
    stop: Stop | None = None
    saved: bool = False  # the job itself has asked to be requeued, so it needs no more time
    usage: Usage = Field(default_factory=Usage)
    notes: tuple[str, ...] = ()
    crowded_by: str | None = None  # who lately held memory that was promised to this job
    gpu_fault: str | None = None
    checking_cuda: bool = False  # after its failure, which can take longer than a reading
    examined: bool = False  # crowded_by and gpu_fault come from a reading taken after the job failed
    idle: bool = False  # it has left its GPUs idle for long, and its owner asked to hear of that
    uncapped: bool = False  # a program in usage.uncapped has had ample time to report a cap
    busy_on_gpu: tuple[int, ...] = ()  # the pids of its processes on GPUs that it keeps busy
    processes: tuple[tuple[int, int], ...] = ()  # the pid and start time of each root of the job's process tree
    pausing: Pausing | None = None


class ResultFile(Record):
    format: int = FORMAT
    ended_at: float
    result: Result
    usage: Usage
    notes: tuple[str, ...] = ()  # the worker's own


# For the launch file of a worker that runs this code.
KNOWN_ORDERS = (*ControlFile.model_fields, *map(str, Reason))
