"""What the daemon and a worker tell each other about an attempt."""

import secrets

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.job import Job, Result, Stop
from gpuq.models.usage import Usage


class LaunchFile(Record):
    format: int = FORMAT
    job: Job
    grace_s: float
    context_mib: int  # what to leave to the CUDA context until it is measured
    uuids: tuple[str, ...] = ()  # of its GPUs
    cuda_names: tuple[str, ...] = ()  # of its GPUs, for CUDA_VISIBLE_DEVICES
    preload: str | None = None  # the library that keeps the start-up hook
    # Where its processes report their memory. Whoever starts the job makes it, as the job's owner.
    peaks_folder: str = Field(default_factory=lambda: f"/tmp/gpuq-peaks-{secrets.token_hex(8)}")


class ControlFile(Record):
    """The daemon's latest word. It is also where a running job's usage outlives the daemon."""

    format: int = FORMAT
    time_s: float | None = None
    retries: int | None = None  # once they have been edited
    stop: Stop | None = None
    usage: Usage = Field(default_factory=Usage)
    notes: tuple[str, ...] = ()
    crowded_by: str | None = None  # who lately held memory that was promised to this job
    gpu_fault: str | None = None
    checking_cuda: bool = False  # after its failure, which can take longer than a reading
    examined: bool = False  # crowded_by and gpu_fault come from a reading taken after the job failed
    idle: bool = False  # it has left its GPUs idle for long, and its owner asked to hear of that
    uncapped: bool = False  # a program in usage.uncapped has had ample time to report a cap


class ResultFile(Record):
    format: int = FORMAT
    ended_at: float
    result: Result
    usage: Usage
