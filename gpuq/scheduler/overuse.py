"""Finds jobs that hold memory which was promised to others. The caps cannot prevent every case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuq.models.usage import LARGEST_CONTEXT_MIB
from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.snapshot import Card, RunningJob
from gpuq.units import format_size

# The driver rounds, and libraries keep small buffers, so a job can be a little over without doing harm.
TOLERANCE_MIB = 256


@dataclass(frozen=True, kw_only=True)
class Overuse:
    job: int
    card: int
    used_mib: int
    reserved_mib: int  # 0 on a card that it was not given
    victims: tuple[int, ...]


def _excess_mib(job: RunningJob, card: Card) -> int:
    used_mib = job.used_mib.get(card.index, 0)
    if card.index not in job.gpus:
        return used_mib
    return 0 if job.reserved_mib is None else max(0, used_mib - job.reserved_mib)


def _obeys_cap(job: RunningJob, card: Card) -> bool:
    """Whether the job's excess can be explained by CUDA contexts that are larger than gpuq assumed."""
    return _excess_mib(job, card) <= job.capped.get(card.index, 0) * LARGEST_CONTEXT_MIB


def _bounded(job: RunningJob, card: Card, here: Sequence[RunningJob]) -> RunningJob:
    """Once others share its card, a `--mem auto` job on a whole card is limited to what they have not reserved."""
    later_mib = sum(other.reserved_mib or 0 for other in here if other is not job and card.index in other.gpus)
    shares_it = job.reserved_mib is None and card.index in job.gpus and later_mib
    return replace(job, reserved_mib=max(1, card.capacity_mib - later_mib)) if shares_it else job


def overuses(cards: Sequence[Card], running: Sequence[RunningJob]) -> list[Overuse]:
    """The fewest jobs to stop. A job may stay over its reservation while everyone else's still fits."""
    found = []
    for card in cards:
        here = [job for job in running if card.index in job.gpus or job.used_mib.get(card.index)]
        # With any job's figure unknown, the sums are not to be trusted.
        if card.unavailable or any(card.index not in job.used_mib for job in here):
            continue
        here = [_bounded(job, card, here) for job in here]
        short_mib = sum(held_mib(job, card) for job in here) - card.capacity_mib
        short_mib += sum(outsider.mib for outsider in card.outsiders)
        for job in sorted(here, key=lambda job: (-_excess_mib(job, card), job.id)):
            used_mib, excess_mib = job.used_mib[card.index], _excess_mib(job, card)
            victims = tuple(
                other.id
                for other in here
                if other is not job and held_mib(other, card) - other.used_mib[card.index] > TOLERANCE_MIB
            )
            if victims and min(excess_mib, short_mib) > TOLERANCE_MIB and not _obeys_cap(job, card):
                reserved_mib = used_mib - excess_mib
                found.append(
                    Overuse(job=job.id, card=card.index, used_mib=used_mib, reserved_mib=reserved_mib, victims=victims)
                )
                short_mib -= used_mib
    return found


def crowded_by(job: RunningJob, cards: Sequence[Card], running: Sequence[RunningJob], idle_percent: int) -> str | None:
    """Names the process or job that holds memory which this job was promised, if there is one."""
    for card in cards:
        if card.index not in job.gpus:
            continue
        others = [other for other in running if other.id != job.id and other.used_mib.get(card.index)]
        # Another queue's reservation is only a claim, and holds no memory yet.
        outsiders = [outsider for outsider in card.outsiders if outsider.pid or outsider.user is None]
        taken_mib = sum(other.used_mib[card.index] for other in others) + sum(o.mib for o in outsiders)
        # A whole-card job is placed beside a desktop, so it is promised no more than the rest.
        promised_mib = job.reserved_mib or card.capacity_mib * (100 - idle_percent) / 100
        if card.capacity_mib - taken_mib >= promised_mib:
            continue
        culprits = [
            (other.used_mib[card.index], f"{other.user}'s job {other.id}")
            for other in others
            if job.reserved_mib is None or other.reserved_mib is None or _excess_mib(other, card)
        ]
        culprits += [
            (o.mib, f"{o.user}'s {o.what} (pid {o.pid}, outside the queue)" if o.pid else "an unknown process")
            for o in outsiders
        ]
        if culprits:
            mib, who = max(culprits)
            return f"{who} held {format_size(mib)} of GPU {card.index}"
    return None
