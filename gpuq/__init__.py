"""The job queue for a shared GPU workstation. docs/python.md describes these names.

Each is loaded when first used, so that importing gpuq costs a script nothing.
"""

lazy from importlib.metadata import distributions

from gpuq.errors import GpuqError, JobFailed, NoRoom, OutOfMemory, Refused, Unavailable
lazy from gpuq.api.bookings import book, bookings, cancel_booking
lazy from gpuq.api.executor import Executor
lazy from gpuq.api.gpus import GpuMemory, freest_gpu, gpu_memory, require
lazy from gpuq.api.jobs import Job, Sweep, submit, sweep
lazy from gpuq.api.reservation import Reservation, reserve
lazy from gpuq.api.search import history

__all__ = [
    "Executor",
    "GpuMemory",
    "GpuqError",
    "Job",
    "JobFailed",
    "NoRoom",
    "OutOfMemory",
    "Refused",
    "Reservation",
    "Sweep",
    "Unavailable",
    "book",
    "bookings",
    "cancel_booking",
    "freest_gpu",
    "gpu_memory",
    "history",
    "require",
    "reserve",
    "submit",
    "sweep",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        # A copy that was never installed has no version, and code that looks for one expects AttributeError.
        for installed in distributions(name="gpuq-scheduler"):
            return installed.version
    raise AttributeError(f"module 'gpuq' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
