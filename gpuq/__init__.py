"""The job queue for a shared GPU workstation. docs/python.md describes these names.

Each is loaded when first used, so that importing gpuq costs a script nothing.
"""

import importlib

from gpuq.errors import GpuqError, NoRoom, Refused, Unavailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuq.api.gpus import GpuMemory, freest_gpu, gpu_memory, require
    from gpuq.api.jobs import Job, Sweep, submit, sweep
    from gpuq.api.reservation import Reservation, reserve

    __version__: str

_MODULES = {
    **dict.fromkeys(("GpuMemory", "freest_gpu", "gpu_memory", "require"), "gpus"),
    **dict.fromkeys(("Job", "Sweep", "submit", "sweep"), "jobs"),
    **dict.fromkeys(("Reservation", "reserve"), "reservation"),
}

__all__ = [
    "GpuMemory",
    "GpuqError",
    "Job",
    "NoRoom",
    "Refused",
    "Reservation",
    "Sweep",
    "Unavailable",
    "freest_gpu",
    "gpu_memory",
    "require",
    "reserve",
    "submit",
    "sweep",
]


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import distributions

        # A folder that was never installed has none, and those who probe for it expect AttributeError.
        for installed in distributions(name="gpuq-scheduler"):
            return installed.version
    if name not in _MODULES:
        raise AttributeError(f"module 'gpuq' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpuq.api.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
