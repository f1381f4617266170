"""The cards as people are shown them, with a daemon or without."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil

from gpuq.host.attribution import Attributor, fallback_size, with_neighbours
from gpuq.host.neighbours import Neighbours
from gpuq.host.processes import ProcessTable
from gpuq.host.reading import GpuReading, Reading
from gpuq.host.sampler import Sampler
from gpuq.models.settings import Settings
from gpuq.models.views import GpuView, OutsiderView
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.capacity import card_loads
from gpuq.scheduler.estimator import Estimator
from gpuq.scheduler.snapshot import Snapshot
from gpuq.units import MIB


def gpu_views(snapshot: Snapshot, reading: Reading) -> list[GpuView]:
    readings = {gpu.index: gpu for gpu in reading.gpus}
    views = []
    for card, load in zip(snapshot.cards, card_loads(snapshot), strict=True):
        gpu = readings.get(card.index) or GpuReading(index=card.index)
        views.append(
            GpuView(
                index=card.index,
                uuid=card.uuid,
                name=card.name,
                capacity_mib=card.capacity_mib,
                used_mib=load.used_mib,
                reserved_mib=load.promised_mib,
                outside_mib=load.outside_mib,
                room_mib=0 if card.unavailable else load.room_mib,
                util=gpu.util,
                temperature_c=gpu.temperature_c,
                power_w=gpu.power_w,
                jobs=tuple(job.id for job in snapshot.running if card.index in (*job.gpus, *job.used_mib)),
                outsiders=tuple(OutsiderView(user=o.user, what=o.what, pid=o.pid, mib=o.mib) for o in card.outsiders),
                unavailable=card.unavailable,
            )
        )
    return views


def read_without_daemon(settings: Settings) -> tuple[Snapshot, Reading]:
    """The machine as a daemon with no jobs would see it."""
    # In a thread, since a notebook's own thread already runs an event loop.
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(asyncio.run, _read_once(settings.host.driver_timeout_s)).result()
    snapshot = without_jobs(reading, settings, Attributor())
    table, neighbours = ProcessTable(), Neighbours(settings.host.shared_folder)
    table.refresh()
    cards = with_neighbours(snapshot.cards, neighbours.read(), table)
    neighbours.close()
    return replace(snapshot, cards=cards), reading


def without_jobs(reading: Reading, settings: Settings, attributor: Attributor) -> Snapshot:
    memory = psutil.virtual_memory()
    fallback = fallback_size(settings.host.gpu_memory_mib, memory.total // MIB)
    return Snapshot(
        cards=attributor.attribution(reading, (), (), fallback).cards,
        running=(),
        backlog=Backlog(),
        estimator=Estimator(),
        recent_use={},
        rules=settings.scheduling,
        cores=len(os.sched_getaffinity(0)),
        ram_mib=memory.available // MIB,
    )


async def _read_once(timeout_s: float) -> Reading:
    sampler = Sampler()
    try:
        return await sampler.read(timeout_s)
    finally:
        await sampler.close()
