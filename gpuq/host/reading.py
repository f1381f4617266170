"""One reading of the driver. None means unknown. Plain dataclasses keep the sampler small and quick to start."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count


@dataclass(frozen=True, kw_only=True)
class GpuProcess:
    pid: int
    mib: int | None
    util: int | None
    graphics: bool  # only draws, like Xorg


@dataclass(frozen=True, kw_only=True)
class GpuReading:
    index: int  # the driver's, until `renumber` replaces it with gpuq's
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
# Python exits with 1 after an exception. A driver that crashes the sampler ends it with a signal.
BROKEN = Reading(problem="gpuq's own reader of the GPUs does not start, so gpuq must be installed again")
LOST = "lost by the driver"


def renumber(reading: Reading, numbers: dict[str, int]) -> Reading:
    """Gives each GPU its number in `numbers`, by UUID. A new GPU is added, at the driver's index if that is free."""
    if not reading.gpus:
        return reading
    for gpu in reading.gpus:
        if gpu.uuid and gpu.uuid not in numbers:
            numbers[gpu.uuid] = _free_number(gpu.index, set(numbers.values()))
    listed = {gpu.uuid for gpu in reading.gpus}
    missing = sorted((number, uuid) for uuid, number in numbers.items() if uuid not in listed)
    by_index: dict[int, int] = {}
    for gpu in reading.gpus:
        # A lost GPU does not tell its UUID to a new client.
        if gpu.uuid:
            by_index[gpu.index] = numbers[gpu.uuid]
        elif missing:
            by_index[gpu.index] = missing.pop(0)[0]
        else:
            by_index[gpu.index] = _free_number(gpu.index, {*numbers.values(), *by_index.values()})
    gpus = [_numbered(gpu, by_index, reading) for gpu in reading.gpus]
    gpus += [GpuReading(index=number, uuid=uuid, problem=LOST) for number, uuid in missing]
    return replace(reading, gpus=tuple(sorted(gpus, key=lambda gpu: gpu.index)))


def _free_number(wanted: int, taken: set[int]) -> int:
    return next(number for number in count(wanted) if number not in taken)


def _numbered(gpu: GpuReading, by_index: Mapping[int, int], reading: Reading) -> GpuReading:
    # CUDA may skip an unusable GPU, which shifts later indices. Only then is the UUID used, as some programs reject it.
    in_doubt = any(earlier.problem for earlier in reading.gpus[: gpu.index])
    return replace(
        gpu,
        index=by_index[gpu.index],
        driver_index=gpu.index,
        cuda_name=gpu.uuid if in_doubt else str(gpu.index),
        distances={by_index[other]: distance for other, distance in gpu.distances.items() if other in by_index},
    )
