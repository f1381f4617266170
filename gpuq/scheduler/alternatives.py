"""The nearest smaller request that would start now."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpuq.models.request import Resources
from gpuq.scheduler.durations import duration
from gpuq.scheduler.plan import Obstacle, Round
from gpuq.scheduler.sizing import Need, need_of
from gpuq.scheduler.snapshot import WaitingJob
from gpuq.units import format_duration, format_size

LEAST_MIB = 1024  # little but a CUDA context fits in less
STEP_MIB = 512
LEAST_S = 60


def smaller_request(job: WaitingJob, state: Round) -> str | None:
    """As the options to change."""
    for options, resources in _smaller(job, need_of(job, state.snapshot), state):
        changed = replace(job, resources=resources)
        seconds = duration(changed, state.snapshot).seconds
        if not isinstance(state.open_gpus(changed, need_of(changed, state.snapshot), seconds), Obstacle):
            return options
    return None


def _smaller(job: WaitingJob, need: Need, state: Round) -> Iterator[tuple[str, Resources]]:
    """The least sacrifice first."""
    asked, node = job.resources, state.node
    for window_s in sorted((reservation.window_s for reservation in state.reservations), reverse=True):
        # A tenth is left over, so that the advice still holds by the time that it is typed.
        step_s = 3600 if window_s > 6 * 3600 else LEAST_S
        seconds = window_s * 0.9 // step_s * step_s
        if 0 < seconds < (asked.time_s or window_s):
            yield f"--time {format_duration(seconds)}", asked.but(time_s=seconds)
    if asked.ram_mib and LEAST_MIB <= (ram_mib := _rounded(node.ram_mib)) < asked.ram_mib:
        yield f"--ram {format_size(ram_mib)}", asked.but(ram_mib=ram_mib)
    rooms = {_rounded(capacity.room_mib) for capacity in node.gpus_for(job)}
    rooms |= {_rounded(drain.spare_mib) for reservation in state.reservations for drain in reservation.cards.values()}
    sizes = [mib for mib in sorted(rooms, reverse=True) if LEAST_MIB <= mib < (need.mib or mib + 1)]
    for gpus in range(asked.gpus, 0, -1):
        fewer = [f"--gpus {gpus}"] if gpus < asked.gpus else []
        if fewer:
            yield fewer[0], asked.but(gpus=gpus)
        for mib in sizes:
            options = " ".join([*fewer, f"--mem {format_size(mib)}"])
            yield options, asked.but(gpus=gpus, mem_mib=mib, auto_mem=False)


def _rounded(mib: float) -> int:
    return int(max(0, mib) // STEP_MIB) * STEP_MIB
