"""Requests about the past. Any user may see all of it."""

import asyncio
import time
from collections.abc import AsyncGenerator

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.models.accounting import Report, Totals
from gpuq.models.timeline import AllocationIntervals, GpuSamples
from gpuq.protocol import ReadGpuSamples, ReadIntervals, ReadReport, ReadTotals

PAGE = 250


async def read_report(daemon: Daemon, caller: Caller, request: ReadReport) -> Report:
    await daemon.journal.synced(1)  # a new daemon's first copy of the totals may be on its way
    earlier = await daemon.journal.read(lambda store: store.history.totals_at(time.time() - request.last_s))
    later = daemon.accounting.totals(daemon.attempts.all, time.time())
    return Report.between(earlier or later, later, request.user)


async def read_totals(daemon: Daemon, caller: Caller, request: ReadTotals) -> Totals:
    return daemon.accounting.totals(daemon.attempts.all, time.time())


async def read_intervals(
    daemon: Daemon, caller: Caller, request: ReadIntervals
) -> AsyncGenerator[AllocationIntervals, None]:
    now = time.time()
    intervals = daemon.accounting.intervals(daemon.attempts.all, now - request.last_s, now)
    for start in range(0, len(intervals), PAGE):
        yield AllocationIntervals.model_construct(intervals=tuple(intervals[start : start + PAGE]))
        await asyncio.sleep(0)


async def read_gpu_samples(daemon: Daemon, caller: Caller, request: ReadGpuSamples) -> GpuSamples:
    return GpuSamples.model_construct(
        gpu_samples=tuple(gpu_sample for gpu_sample in daemon.accounting.gpu_samples if gpu_sample.at > request.after)
    )
