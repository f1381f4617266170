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
    index: int
    problem: str | None = None  # why it cannot be used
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
    absent: bool = False  # no driver is there at all
    replaced: bool = False  # the library on disk is no longer the one that was loaded


# The child that gives a reading for each line on its stdin, and what its silence comes to.
SAMPLER_COMMAND = (sys.executable, "-P", "-m", "gpuq.machine.sampler_process")
SILENT = Reading(problem="the NVIDIA driver does not answer")
