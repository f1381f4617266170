"""The states of a job, and the reasons that say more."""

from enum import StrEnum


class State(StrEnum):
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def waiting(self) -> bool:
        return self in (State.QUEUED, State.HELD)

    @property
    def ended(self) -> bool:
        return self in (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Reason(StrEnum):
    ERROR = "error"  # the command's own exit code, or a signal from elsewhere
    NOT_STARTED = "not-started"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out-of-memory"
    OUT_OF_RAM = "out-of-ram"
    OVER_RESERVATION = "over-reservation"
    CROWDED_OUT = "crowded-out"
    GPU_FAULT = "gpu-fault"
    UNSUPPORTED_GPU = "unsupported-gpu"
    LOST = "lost"
    CANCELLED = "cancelled"
    DEPENDENCY = "dependency"
    # These end an attempt, and never a job.
    PREEMPTED = "preempted"
    REQUEUED = "requeued"
