"""How much GPU memory a job is promised: what it declared, or for `--mem auto` what earlier runs needed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuq.scheduler.admission import suits
from gpuq.scheduler.estimator import RunStats
from gpuq.scheduler.snapshot import RunningJob, Snapshot, WaitingJob
from gpuq.text import count
from gpuq.units import format_size

MARGIN = 0.10
EXTRA_MARGIN = 0.25  # extra margin if only runs of other commands are known, divided by their number
# After a run has run out of memory, the size grows by the first factor, and by up to the second if there is room.
LEAST_GROWTH, GROWTH = 1.5, 2
WHOLE_FROM_RESTART = 3
AMPLE = 0.5  # of a card: a program's first run does not wait for more room than this
# Room smaller than this share of a card would be of no use to anyone else.
USELESS = 0.15
SETTLED = 0.05  # of a whole run: a job that is too short ever to be warm must have been steady for this long


class Need(NamedTuple):
    mib: int | None  # the least room, on each card, in which it starts; None for whole cards
    most_mib: float = 0  # an automatic job takes up to this much if there is room
    least_capacity_mib: int = 1  # for whole cards
    why: str = ""  # for an automatic size


def need_of(job: WaitingJob, snapshot: Snapshot) -> Need:
    if not job.resources.gpus:
        return Need(None)
    if not job.resources.auto_mem:
        return Need(job.resources.mem_mib)
    capacities = sorted([card.capacity_mib for card in snapshot.cards if suits(job.resources, card)])
    largest = min(capacities[-job.resources.gpus :], default=0)
    need = _learned(job, snapshot) or Need(
        round(AMPLE * min(filter(None, capacities), default=1)), math.inf, why="no run of this program has ended yet"
    )
    assert need.mib is not None
    least, most, why = need.mib, need.most_mib, need.why
    if job.failed_at_mib:
        least, most = max(least, round(job.failed_at_mib * LEAST_GROWTH)), max(most, job.failed_at_mib * GROWTH)
        why = f"it ran out of memory at {format_size(job.failed_at_mib)}"
        if job.restarts >= WHOLE_FROM_RESTART:
            least = largest
    if least > largest * (1 - USELESS):
        return Need(None, least_capacity_mib=max(1, min(least, largest)), why=why)
    return Need(least, math.inf if most > largest * (1 - USELESS) else most, why=why)


def _learned(job: WaitingJob, snapshot: Snapshot) -> Need | None:
    runs = snapshot.estimator.program(job.signature).runs_near(job.signature)
    if not runs:
        return None
    least = max([run.need_mib or 0 for run in runs if run.representative], default=0)
    if same := runs[0].signature.command == job.signature.command:
        most, why = _enough_mib(runs), f"the same command needed {format_size(least)}"
    else:
        most = round(least * (1 + MARGIN + EXTRA_MARGIN / len(runs)))
        why = f"{count(len(runs), 'similar run')} needed up to {format_size(least)}"
    if (short_mib := _shortage_mib(runs)) and short_mib * GROWTH > most:
        why = f"a run like it ran out of memory at {format_size(short_mib)}"
        return Need(max(least, round(short_mib * (1 + MARGIN))), short_mib * GROWTH, why=why)
    return Need(most if same else least, most, why=why)


def _shortage_mib(runs: Sequence[RunStats]) -> int:
    return max(run.out_of_memory_at_mib or 0 for run in runs)


def _enough_mib(runs: Sequence[RunStats]) -> int:
    """For runs of one command. A size in which it has run to its end needs no margin."""
    need_mib = max([run.need_mib or 0 for run in runs if run.representative], default=0)
    proven = [run.reserved_mib for run in runs if run.succeeded and run.reserved_mib and run.reserved_mib >= need_mib]
    return min([round(need_mib * (1 + MARGIN)), *proven])


def smaller_size(job: RunningJob, snapshot: Snapshot) -> int | None:
    """What a running automatic job can do with, if that frees room worth having.

    Only whole runs of its program are evidence. They show how far a run grows after it has first worked steadily.
    """
    if not (job.resources.auto_mem and job.early_need_mib and job.need_mib) or job.pause:
        return None
    runs = snapshot.estimator.program(job.signature).runs_near(job.signature)
    whole = [run for run in runs if run.succeeded and run.representative and run.need_mib]
    growths = [run.need_mib / run.early_need_mib for run in whole if run.need_mib and run.early_need_mib]
    if not growths or not (job.warm or job.steady_s >= SETTLED * max(run.seconds for run in whole)):
        return None
    # A run that ran out before it worked steadily says nothing of later growth.
    growths += [
        LEAST_GROWTH * run.out_of_memory_at_mib / run.early_need_mib
        for run in runs
        if run.out_of_memory_at_mib and run.early_need_mib
    ]
    mib = round(max(job.need_mib, job.early_need_mib * max(growths)) * (1 + MARGIN))
    if runs[0].signature.command == job.signature.command:
        mib = max(mib, _enough_mib(runs))
    capacities = [card.capacity_mib for card in snapshot.cards if card.index in job.gpus]
    held_mib = job.reserved_mib or min(capacities, default=0)
    return mib if mib < held_mib * (1 - MARGIN / 2) else None
