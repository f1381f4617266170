"""The cards as people are shown them, with a daemon or without."""

import asyncio
import os
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from gpuq.host.attribution import Attributor, fallback_size, with_neighbours
from gpuq.host.neighbours import Neighbours
from gpuq.host.processes import ProcessTable
from gpuq.host.reading import GpuReading, Reading
from gpuq.host.sampler import Sampler
from gpuq.models.settings import Settings
from gpuq.models.views import GpuView, Holding, OutsiderView
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.capacity import Load, card_loads, held_mib
from gpuq.scheduler.estimator import Estimator
from gpuq.scheduler.snapshot import Card, Snapshot
from gpuq.units import MIB


def gpu_views(snapshot: Snapshot, reading: Reading, untold: Container[tuple[int, int]] = ()) -> list[GpuView]:
    """`untold` holds a job and a card wherever the driver does not tell that job's memory from the rest."""
    readings = {gpu.index: gpu for gpu in reading.gpus if not gpu.problem}
    return [
        _gpu_view(card, load, snapshot, readings.get(card.index), untold)
        for card, load in zip(snapshot.cards, card_loads(snapshot), strict=True)
    ]


def _gpu_view(
    card: Card, load: Load, snapshot: Snapshot, gpu: GpuReading | None, untold: Container[tuple[int, int]]
) -> GpuView:
    holdings = tuple(
        Holding(
            job=job.id,
            user=job.user,
            used_mib=None if not gpu or (job.id, card.index) in untold else job.used_mib.get(card.index, 0),
            reserved_mib=max(held_mib(job, card), job.used_mib.get(card.index, 0)),
            stray=card.index not in job.gpus,
            paused=bool(job.pause and job.pause.held_mib),
        )
        for job in snapshot.running
        if card.index in (*job.gpus, *job.used_mib) or (job.id, card.index) in untold
    )
    figures: dict[str, Any] = {}
    if gpu:
        sizeless = {process.pid for process in gpu.processes or () if process.mib is None}
        figures = {
            "taken_mib": gpu.used_mib,
            "room_mib": 0 if card.unavailable else load.room_mib,
            "util": gpu.util,
            "temperature_c": gpu.temperature_c,
            "power_w": gpu.power_w,
            "outsiders": tuple(
                OutsiderView(
                    user=each.user, what=each.what, pid=each.pid, mib=None if each.pid in sizeless else each.mib
                )
                for each in card.outsiders
            ),
        }
        if all(holding.used_mib is not None for holding in holdings) and not (sizeless and gpu.used_mib is None):
            taken_mib = load.used_mib + load.outside_mib
            figures |= {"taken_mib": taken_mib, "used_mib": load.used_mib, "outside_mib": load.outside_mib}
    return GpuView(
        index=card.index,
        uuid=card.uuid,
        name=card.name,
        capacity_mib=card.capacity_mib,
        reserved_mib=load.promised_mib,
        jobs=tuple(holding.job for holding in holdings),
        holdings=holdings,
        unavailable=card.unavailable,
        **figures,
    )


def read_without_daemon(settings: Settings) -> tuple[Snapshot, Reading]:
    """The machine as a daemon with no jobs would see it."""
    # In a thread, since a notebook's own thread already runs an event loop.
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(asyncio.run, _read_once(settings.host.driver_timeout_s)).result()
    return without_jobs(reading, settings, Attributor()), reading


def without_jobs(reading: Reading, settings: Settings, attributor: Attributor) -> Snapshot:
    memory = psutil.virtual_memory()
    fallback = fallback_size(settings.host.gpu_memory_mib, memory.total // MIB)
    table, neighbours = ProcessTable(), Neighbours(settings.host.shared_folder)
    if reservations := neighbours.read():
        table.refresh()
    neighbours.close()
    return Snapshot(
        cards=with_neighbours(attributor.attribution(reading, (), (), fallback).cards, reservations, table),
        running=(),
        backlog=Backlog(),
        estimator=Estimator(),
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
