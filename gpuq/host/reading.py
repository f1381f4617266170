"""One look at the driver. None means unknown. Plain dataclasses keep the sampler small and quick to start."""

import sys
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class GpuProcess:
    pid: int
    mib: int | None
    util: int | None
    graphics: bool  # only draws, like Xorg


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    index: int  # the driver's, until numbering.py has put gpuq's in its place
    driver_index: int | None = None  # None for a GPU that the driver no longer lists
    cuda_name: str | None = None  # for CUDA_VISIBLE_DEVICES
    problem: str | None = None  # why it cannot be used
    faulty: bool = False  # the problem is one that a reset may cure
    uuid: str | None = None
    name: str | None = None
    total_mib: int | None = None
    capacity_mib: int | None = None  # less what the driver keeps
    used_mib: int | None = None
    util: int | None = None
    memory_util: int | None = None
    temperature_c: int | None = None
    power_w: int | None = None
    one_process: bool = False
    persistent: bool | None = None  # the driver stays loaded between jobs
    distances: dict[int, int] = field(default_factory=dict)
    processes: tuple[GpuProcess, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Reading:
    gpus: tuple[GpuReading, ...] = ()
    problem: str | None = None  # why no GPU can be used
    version: str | None = None  # of the driver
    absent: bool = False  # no driver is there at all
    replaced: bool = False  # the library on disk is no longer the one that was loaded


# The child that gives a reading for each line on its stdin. Before the first, it prints an empty line when it has
# opened the driver, and another as it sets up each GPU.
SAMPLER_COMMAND = (sys.executable, "-P", "-m", "gpuq.host.sampler_process")
# Without persistence mode, opening takes up to 3 s a GPU, so it gets this many times the timeout of a reading.
OPENING_TIMEOUTS = 6
SILENT = Reading(problem="the NVIDIA driver does not answer")
LOST = "lost by the driver"
