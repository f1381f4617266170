"""Looking at the GPUs. None of this needs a daemon or creates a CUDA context."""

import functools
from dataclasses import dataclass
from typing import Unpack

from gpuq.errors import NoRoom
from gpuq.host.nvml import Driver
from gpuq.units import parse_size

# Only `require` needs these, which load pydantic.
lazy from gpuq.api.arguments import CheckOptions, parse_options
lazy from gpuq.client.availability import check_now
lazy from gpuq.home import Home
lazy from gpuq.models.request import Resources
lazy from gpuq.models.spec import Use


@dataclass(frozen=True)
class GpuMemory:
    """One GPU, as its driver sees it. `index` is nvidia-smi's, and CUDA's under CUDA_DEVICE_ORDER=PCI_BUS_ID."""

    index: int
    uuid: str
    name: str
    used_mib: int
    free_mib: int
    total_mib: int


_driver = functools.cache(Driver)


def gpu_memory() -> list[GpuMemory]:
    """Every GPU that can be used and tells its memory; none if there is no driver."""
    reading = _driver().read()
    if reading.problem:
        _driver.cache_clear()
    return [
        GpuMemory(
            gpu.index, gpu.uuid or "", gpu.name or "", gpu.used_mib, gpu.capacity_mib - gpu.used_mib, gpu.total_mib
        )
        for gpu in reading.gpus
        if not gpu.problem and gpu.total_mib and gpu.capacity_mib and gpu.used_mib is not None
    ]


def freest_gpu(mem: str | None = None) -> GpuMemory | None:
    """The GPU with the most free memory now, or None if there is none with at least `mem`."""
    least_mib = 0 if mem is None else parse_size(str(mem))
    return max((gpu for gpu in gpu_memory() if gpu.free_mib >= least_mib), key=lambda gpu: gpu.free_mib, default=None)


def require(mem: str | None = None, **options: Unpack[CheckOptions]) -> tuple[int, ...]:
    """Like `gpuq check`: returns the GPUs on which that much is free now, or raises NoRoom. It reserves nothing."""
    spec = parse_options(Use.CHECK, {"mem": mem, **options})
    fit = check_now(Resources().amended(spec), Home.find())
    if not fit.fits:
        raise NoRoom(fit.message)
    return fit.gpus
