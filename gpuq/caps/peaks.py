"""Reads the reports that a job's processes write. The job can put anything in their folder."""

import math
import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, islice
from typing import Annotated, Self

from pydantic import Field, model_validator

from gpuq.caps.diagnosis import diagnose, tried_bytes
from gpuq.models.base import Record
from gpuq.models.states import Reason
from gpuq.models.usage import LARGEST_CONTEXT_MIB, Framework, FrameworkPeak, Limit, OutOfMemory
from gpuq.units import MAX_MIB, MIB

MAX_FILES = 10_000
MAX_FILE_BYTES = 8192

Bytes = Annotated[int, Field(ge=0, le=MAX_MIB * MIB)]


class Failure(Record):
    """An allocation that failed, with none after it that worked."""

    gpu: str
    at_s: float
    tried: Annotated[int, Field(ge=0)] | None
    live: Bytes
    pool: Bytes
    limit: Limit | None


class Report(Record):
    """One file of hook/report.py. Times are on the machine's monotonic clock, and sizes are by GPU UUID."""

    framework: Framework | None = None
    capped: bool = False
    first_s: float
    last_s: float
    tensors: dict[str, Bytes]  # at their peak
    pool: dict[str, Bytes]  # likewise
    context: dict[str, Bytes] = Field(default_factory=dict)  # the driver's figure less the pool
    needed: dict[str, Bytes] | None = None  # the pool that its tensors called for; None from an earlier gpuq's hook
    cache: dict[str, Bytes] = Field(default_factory=dict)  # what it would give back if its allowance fell
    allowance: dict[str, Bytes] = Field(default_factory=dict)  # the one that it keeps to now
    failure: Failure | None = None
    error: str = ""  # the exception that ended the process

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if self.first_s > self.last_s:
            raise ValueError("it ends before it begins")
        return self


def read_all_reports(folder: str) -> list[Report]:
    """The reports of all the job's processes, ended or not."""
    with suppress(OSError), _opened(folder) as descriptor, os.scandir(descriptor) as entries:
        names = (entry.name for entry in islice(entries, MAX_FILES) if entry.name.endswith(".json"))
        return [report for name in names if (report := _read(descriptor, name, Report))]
    return []


def last_error(reports: Collection[Report]) -> str:
    """The earliest error among the job's last processes, since the other ranks fail because of that one."""
    last_start_s = max((report.first_s for report in reports), default=0)
    failed = [(report.last_s, report.error) for report in reports if report.error and report.last_s >= last_start_s]
    return min(failed)[1] if failed else ""


def read_reports(folder: str, owner: int, pids: Iterable[int]) -> dict[int, Report] | None:
    return read_files(folder, owner, pids, ".json", Report)


def read_files[R: Record](
    folder: str, owner: int, pids: Iterable[int], suffix: str, kind: type[R]
) -> dict[int, R] | None:
    """What these processes have written, by pid. None if the folder is missing or is not `owner`'s."""
    with suppress(OSError), _opened(folder) as descriptor:
        if os.fstat(descriptor).st_uid == owner:
            return {pid: found for pid in pids if (found := _read(descriptor, f"{pid}{suffix}", kind))}
    return None


def framework_peak(reports: Collection[Report], context_mib: int) -> FrameworkPeak | None:
    """The peaks of processes that ran at the same time add up; those of consecutive ones do not.

    `context_mib` stands in where none was measured.
    """
    gpus = {gpu for report in reports if report.framework for gpu, size in report.tensors.items() if size}
    peak = None
    for gpu in sorted(gpus):
        there = [report for report in reports if report.tensors.get(gpu) or report.context.get(gpu)]
        peak = _peak_on(gpu, there, context_mib * MIB).at_least(peak)
    if failed := _failed(reports):
        report, failure = failed
        assert report.framework
        peak = peak or FrameworkPeak(framework=report.framework, tensors_mib=0)
        return peak.but(out_of_memory=_out_of_memory(report, failure, reports, context_mib * MIB))
    return peak


def _failed(reports: Collection[Report]) -> tuple[Report, Failure] | None:
    """The last process to run out of GPU memory, and how."""
    found = [(report, failure) for report in reports if report.framework and (failure := _failure_of(report))]
    return max(found, key=lambda pair: pair[1].at_s, default=None)


def _failure_of(report: Report) -> Failure | None:
    if report.failure or diagnose(report.error) is not Reason.OUT_OF_MEMORY:
        return report.failure
    # Only the text is known. Its peak stands for what it held, and the driver's own error is never a cap's.
    gpu = max(report.tensors, key=report.tensors.__getitem__, default="")
    held = report.tensors.get(gpu, 0)
    limit: Limit | None = "card" if "CUDA error: out of memory" in report.error else None
    return Failure(gpu=gpu, at_s=report.last_s, tried=tried_bytes(report.error), live=held, pool=held, limit=limit)


def _out_of_memory(report: Report, failure: Failure, reports: Collection[Report], assumed_context: int) -> OutOfMemory:
    gpu = failure.gpu
    beside = [other for other in reports if other is not report and other.first_s <= failure.at_s <= other.last_s]
    rest = report.context.get(gpu, assumed_context)
    rest += sum(other.context.get(gpu, 0) + _needed(other, gpu) for other in beside)
    return OutOfMemory(
        tried_mib=None if failure.tried is None else _mib(failure.tried),
        live_mib=_mib(failure.live + rest),
        held_mib=_mib(failure.pool + rest),
        limit=failure.limit,
        went_on=any(other.first_s > report.last_s and other.tensors for other in reports),
    )


def _needed(report: Report, gpu: str) -> int:
    return (report.needed or {}).get(gpu, 0)


def _mib(size: float) -> int:
    return min(math.ceil(size / MIB), MAX_MIB)


def _peak_on(gpu: str, reports: Sequence[Report], assumed_context: int) -> FrameworkPeak:
    tensors = [report.tensors.get(gpu, 0) for report in reports]
    pools = [report.pool.get(gpu, None if size else 0) for report, size in zip(reports, tensors, strict=True)]
    measured = [_measured_context(report, gpu, assumed_context) for report in reports]
    totals = [
        (pool or size) + (context or assumed_context)
        for size, pool, context in zip(tensors, pools, measured, strict=True)
    ]
    needs = [
        _needed(report, gpu) + (context or assumed_context) for report, context in zip(reports, measured, strict=True)
    ]
    _, framework = max((report.tensors.get(gpu, 0), report.framework) for report in reports if report.framework)
    return FrameworkPeak(
        framework=framework,
        tensors_mib=_most_at_once_mib(reports, tensors),
        pool_mib=None if None in pools else _most_at_once_mib(reports, [pool or 0 for pool in pools]),
        total_mib=_most_at_once_mib(reports, totals),
        need_mib=_most_at_once_mib(reports, needs) if any(report.needed for report in reports) else None,
        context_mib=math.ceil(max(measured) / MIB) or None,
    )


def _measured_context(report: Report, gpu: str, assumed: int) -> int:
    """0 if it is not known. Memory beyond the largest real context is another library's, and is left out."""
    context = min(report.context.get(gpu, 0), LARGEST_CONTEXT_MIB * MIB)
    # With no figure for the pool, it was measured only before the first tensor, and has grown since.
    only_a_start = report.tensors.get(gpu) and gpu not in report.pool
    return 0 if only_a_start and context < assumed else context


def _most_at_once_mib(reports: Sequence[Report], sizes: Sequence[int]) -> int:
    steps: Counter[tuple[float, bool]] = Counter()  # at one instant, starts sort before ends
    for report, size in zip(reports, sizes, strict=True):
        steps[report.first_s, False] += size
        steps[report.last_s, True] -= size
    return _mib(max(accumulate((steps[moment] for moment in sorted(steps)), initial=0)))


@contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _read[R: Record](folder: int, name: str, kind: type[R]) -> R | None:
    with suppress(OSError, ValueError, RecursionError):
        if stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            # The job may swap the file for a link or a FIFO at any moment.
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb", 0) as file:
                return kind.decode(file.read(MAX_FILE_BYTES) or b"")
    return None
