"""Errors that people read: each is one sentence with the cause and what to do."""


class GpuqError(Exception):
    """The root of gpuq's errors."""


class Refused(GpuqError):
    """The request cannot be carried out as given, and nothing was changed."""

    def __init__(self, text: str, option: str | None = None) -> None:
        super().__init__(text)
        self.option = option  # the option at fault, such as "gpu-type", if it is known


class NoRoom(GpuqError):
    """The requested resources are not free now."""


class Unavailable(GpuqError):
    """The daemon, its store or the driver cannot be reached."""


class JobFailed(GpuqError):
    """The job of a call ended with neither a result nor an exception of its own."""

    def __init__(self, text: str, job_id: int | None = None, reason: str | None = None) -> None:
        super().__init__(text)
        self.job_id = job_id
        self.reason = reason  # as in `gpuq show --json`, such as "timeout"


class OutOfMemory(JobFailed):
    """The job of a call ran out of GPU memory or of host RAM."""
