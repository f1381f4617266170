"""Reads the peaks that a job's processes wrote. The job can put anything in that folder."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

from pydantic import Field

from gpuq.records.base import Record
from gpuq.records.peaks import Framework, FrameworkPeak
from gpuq.units import MAX_MIB, MIB

MAX_FILES = 10_000
MAX_FILE_BYTES = 4096

Bytes = Annotated[int, Field(ge=0, le=MAX_MIB * MIB)]


class _ProcessPeaks(Record):
    """One file of hook/peak_writer.py. Times are on the machine's monotonic clock."""

    framework: Framework
    first_s: float
    last_s: float
    tensors: dict[str, Bytes]  # by GPU
    pool: dict[str, Bytes]


def read_peaks(folder: str) -> FrameworkPeak | None:
    """The peaks of processes that ran at the same time add up; those of consecutive ones do not."""
    on_gpu: defaultdict[str, list[_ProcessPeaks]] = defaultdict(list)
    for process in _read_folder(folder):
        for gpu, size in process.tensors.items():
            if size and process.first_s <= process.last_s:
                on_gpu[gpu].append(process)
    peaks = [_peak_on(gpu, processes) for gpu, processes in on_gpu.items()]
    return max(peaks, key=lambda peak: peak.tensors_mib, default=None)


def _peak_on(gpu: str, processes: list[_ProcessPeaks]) -> FrameworkPeak:
    tensors = [process.tensors[gpu] for process in processes]
    pools = [process.pool[gpu] for process in processes if gpu in process.pool]
    return FrameworkPeak(
        framework=processes[tensors.index(max(tensors))].framework,
        tensors_mib=_most_at_once_mib(processes, tensors),
        pool_mib=_most_at_once_mib(processes, pools) if len(pools) == len(processes) else None,
    )


def _most_at_once_mib(processes: list[_ProcessPeaks], sizes: list[int]) -> int:
    steps: Counter[tuple[float, bool]] = Counter()  # at one instant, starts sort before ends
    for process, size in zip(processes, sizes, strict=True):
        steps[process.first_s, False] += size
        steps[process.last_s, True] -= size
    held = most = 0
    for _, step in sorted(steps.items()):
        held += step
        most = max(most, held)
    return min(math.ceil(most / MIB), MAX_MIB)


def _read_folder(folder: str) -> Iterator[_ProcessPeaks]:
    try:
        with os.scandir(folder) as entries:
            paths = [
                entry.path
                for entry in islice(entries, MAX_FILES)
                if entry.name.endswith(".json") and entry.is_file(follow_symlinks=False)
            ]
    except OSError:
        return
    for path in paths:
        try:
            yield _ProcessPeaks.decode(_read_start(path))
        except (OSError, ValueError, RecursionError):
            continue


def _read_start(path: str) -> bytes:
    # A process that outlived the job may have swapped the file for a link or a FIFO since the listing.
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        return os.read(descriptor, MAX_FILE_BYTES)
    finally:
        os.close(descriptor)
