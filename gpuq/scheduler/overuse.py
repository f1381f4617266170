"""Finds who holds memory that was promised to others. The caps cannot prevent every case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuq.models.usage import LARGEST_CONTEXT_MIB, TOLERANCE_MIB
from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.snapshot import Card, Outsider, RunningJob
from gpuq.text import count
from gpuq.units import format_size

MAX_NAMED = 4

# What outsiders held when a job was placed, by card and pid. The placement allowed for that much.
type Outside = Mapping[tuple[int, int | None], int]


def outside(cards: Sequence[Card]) -> Outside:
    return {(card.index, outsider.pid): outsider.mib for card in cards for outsider in card.outsiders}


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


def overuses(cards: Sequence[Card], running: Sequence[RunningJob], found: Mapping[int, Outside]) -> list[Overuse]:
    """The fewest jobs to stop. A job may stay over its reservation while everyone else's still fits.

    `found` is by job. An outsider that came after all of a card's jobs is left out, so none is stopped because of it.
    """
    to_stop = []
    for card in cards:
        here = [job for job in running if card.index in job.gpus or job.used_mib.get(card.index)]
        # With any job's figure unknown, the sums are not to be trusted.
        if not here or card.unavailable or any(card.index not in job.used_mib for job in here):
            continue
        short_mib = sum(held_mib(job, card) for job in here) - card.capacity_mib
        for outsider in card.outsiders:
            short_mib += min(
                outsider.mib, max(found.get(job.id, {}).get((card.index, outsider.pid), 0) for job in here)
            )
        for job in sorted(here, key=lambda job: (-_excess_mib(job, card), job.id)):
            used_mib, excess_mib = job.used_mib[card.index], _excess_mib(job, card)
            victims = tuple(
                other.id
                for other in here
                if other is not job
                and not other.stopping  # as a paused job is that wakes to end, in what it still holds
                and held_mib(other, card) - other.used_mib[card.index] > TOLERANCE_MIB
            )
            if victims and min(excess_mib, short_mib) > TOLERANCE_MIB and not _obeys_cap(job, card):
                reserved_mib = used_mib - excess_mib
                to_stop.append(
                    Overuse(job=job.id, card=card.index, used_mib=used_mib, reserved_mib=reserved_mib, victims=victims)
                )
                short_mib -= used_mib
    return to_stop


def crowded_by(
    job: RunningJob, cards: Sequence[Card], running: Sequence[RunningJob], idle_percent: int, found: Outside
) -> str | None:
    """Names those who hold memory that this job was promised, the one that took most first."""
    causes: list[tuple[int, str]] = []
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
        # A job that follows its allowance holds only what gpuq has let it take.
        causes += [
            (_excess_mib(other, card), _name_job(other, card))
            for other in others
            if not (other.follows_allowance and card.index in other.gpus)
        ]
        causes += [(o.mib - found.get((card.index, o.pid), 0), _name_outsider(o, card)) for o in outsiders]
    named = [words for mib, words in sorted(causes, reverse=True) if mib > TOLERANCE_MIB]
    if len(named) > MAX_NAMED:
        named[MAX_NAMED - 1 :] = [f"{count(len(named) - MAX_NAMED + 1, 'other')} held less"]
    return ", and ".join(named) or None


def _name_job(job: RunningJob, card: Card) -> str:
    held = f"{job.user}'s job {job.id} held {format_size(job.used_mib[card.index])} of GPU {card.index}"
    if card.index not in job.gpus:
        return f"{held}, which it was not given"
    return (
        f"{held} against {format_size(job.reserved_mib or 0)} {'estimated' if job.resources.auto_mem else 'reserved'}"
    )


def _name_outsider(outsider: Outsider, card: Card) -> str:
    what = f"{outsider.user}'s {outsider.what}" if outsider.user else outsider.what
    who = f"{what} (pid {outsider.pid}, outside the queue)" if outsider.pid else "an unknown process"
    return f"{who} held {format_size(outsider.mib)} of GPU {card.index}"
