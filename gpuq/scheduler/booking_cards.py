"""Whether a booking can be made, and which cards it gets."""

import math
from collections.abc import Iterator, Sequence

from gpuq.errors import Refused
from gpuq.models.bookings import BookingView, Period
from gpuq.models.request import Resources
from gpuq.scheduler.admission import suits
from gpuq.scheduler.snapshot import Card, RunningJob, Snapshot
from gpuq.text import count, name_gpus
from gpuq.units import format_duration

MAX_NAMED = 4


def most_at_once(bookings: Sequence[BookingView], period: Period) -> int:
    """The most GPUs that these bookings hold together at any moment of the period."""
    within = [booking for booking in bookings if booking.overlaps(period)]
    moments = {max(booking.begins_at, period.begins_at) for booking in within}
    return max((sum(len(b.gpus) for b in within if b.begins_at <= at < b.ends_at) for at in moments), default=0)


def choose_cards(resources: Resources, user: str, period: Period, snapshot: Snapshot) -> list[Card]:
    """Of the cards that nobody has booked for any of the period, those that are surest to be free when it begins."""
    suitable = [card for card in snapshot.cards if card.uuid and suits(resources, card)]
    indices = {card.index for card in suitable}
    rivals = [
        booking
        for booking in snapshot.bookings
        if period.overlaps(Period(begins_at=booking.begins_at, ends_at=booking.ends_at)) and indices & {*booking.gpus}
    ]
    free = [card for card in suitable if not any(card.index in booking.gpus for booking in rivals)]
    if len(free) < resources.gpus:
        named = [f"{each.user} has {name_gpus(each.gpus)}" for each in rivals[:MAX_NAMED]]
        supply = f"Only {count(len(free), 'GPU')}" if free else "No GPU"
        raise Refused(
            f"{supply} can be booked for all of that period ({', '.join(dict.fromkeys(named)) or 'none answers'}): "
            f"choose another time{' or fewer GPUs' * bool(free)}; `gpuq book` lists the bookings."
        )

    def doubt(card: Card) -> tuple[bool, float, int, int]:
        ends = [_latest_end(job) for job in _in_the_way(card, user, period, snapshot)]
        return bool(card.unavailable), max(ends, default=0), len(ends), card.index

    return sorted(sorted(free, key=doubt)[: resources.gpus], key=lambda card: card.index)


def warnings(cards: Sequence[Card], user: str, period: Period, snapshot: Snapshot) -> Iterator[str]:
    jobs = {job.id: job for card in cards for job in _in_the_way(card, user, period, snapshot)}
    for job in jobs.values():
        where = name_gpus(card.index for card in cards if card.index in job.gpus)
        late_s = _latest_end(job) - period.begins_at
        how_long = "it has no time limit" if late_s == math.inf else f"for up to {format_duration(late_s)}"
        yield f"{job.user}'s job {job.id} may still be on {where} when it begins ({how_long}), and is not preemptible."
    for card in cards:
        if card.unavailable:
            yield f"GPU {card.index} cannot be used now ({card.unavailable})."


def _in_the_way(card: Card, user: str, period: Period, snapshot: Snapshot) -> list[RunningJob]:
    staying = (job for job in snapshot.running if not (job.resources.preemptible or job.stopping or job.user == user))
    return [job for job in staying if card.index in job.gpus and _latest_end(job) > period.begins_at]


def _latest_end(job: RunningJob) -> float:
    return job.started_at + job.paused_s + (job.resources.time_s or math.inf)
