"""Gives each GPU a number that stays with its UUID. The driver renumbers the others when one vanishes."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from gpuq.host.reading import LOST, GpuReading, Reading


def renumber(reading: Reading, numbers: dict[str, int]) -> Reading:
    """`numbers` are by UUID, and gain any GPU that is new. It gets the driver's index if that is free."""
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
    # CUDA may not count a GPU that it cannot use. Some programs fail on a UUID, so that is for when it must be.
    in_doubt = any(earlier.problem for earlier in reading.gpus[: gpu.index])
    return replace(
        gpu,
        index=by_index[gpu.index],
        driver_index=gpu.index,
        cuda_name=gpu.uuid if in_doubt else str(gpu.index),
        distances={by_index[other]: distance for other, distance in gpu.distances.items() if other in by_index},
    )
