"""What the daemon and a worker tell each other about an attempt."""

from pydantic import Field

from gpuq.records.base import FORMAT, Record
from gpuq.records.job import Job, Result, Stop
from gpuq.records.usage import Usage


class Launch(Record):
    format: int = FORMAT
    job: Job
    grace_s: float
    context_mib: int
    uuids: tuple[str, ...] = ()  # of its GPUs


class Brief(Record):
    """The daemon's latest word. It is also where a running job's usage outlives the daemon."""

    format: int = FORMAT
    time_s: float | None = None
    retries: int | None = None  # once they have been edited
    stop: Stop | None = None
    usage: Usage = Field(default_factory=Usage)
    notes: tuple[str, ...] = ()
    crowded_by: str | None = None  # who lately held memory that was promised to this job
    gpu_fault: str | None = None
    examined: bool = False  # the two above come from a reading taken after the job failed
    idle: bool = False  # it has left its GPUs idle for long, and its owner asked to hear of that


class Outcome(Record):
    format: int = FORMAT
    ended_at: float
    result: Result
    usage: Usage
