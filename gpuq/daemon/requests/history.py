"""Requests about the past. Any user may see all of it."""

import asyncio
import time
from collections.abc import AsyncGenerator

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.models.accounting import Report, Totals
from gpuq.models.timeline import Pulses, Stints
from gpuq.protocol import ReadPulses, ReadReport, ReadStints, ReadTotals

PAGE = 250


async def read_report(daemon: Daemon, caller: Caller, request: ReadReport) -> Report:
    await daemon.journal.synced(1)  # a new daemon's first copy of the totals may be on its way
    earlier = await daemon.journal.read(lambda store: store.history.totals_at(time.time() - request.last_s))
    later = daemon.chronicle.totals(daemon.runs.all, time.time())
    return Report.between(earlier or later, later, request.user)


async def read_totals(daemon: Daemon, caller: Caller, request: ReadTotals) -> Totals:
    return daemon.chronicle.totals(daemon.runs.all, time.time())


async def read_stints(daemon: Daemon, caller: Caller, request: ReadStints) -> AsyncGenerator[Stints, None]:
    now = time.time()
    stints = daemon.chronicle.stints(daemon.runs.all, now - request.last_s, now)
    for start in range(0, len(stints), PAGE):
        yield Stints.model_construct(stints=tuple(stints[start : start + PAGE]))
        await asyncio.sleep(0)


async def read_pulses(daemon: Daemon, caller: Caller, request: ReadPulses) -> Pulses:
    return Pulses.model_construct(pulses=tuple(pulse for pulse in daemon.chronicle.pulses if pulse.at > request.after))
