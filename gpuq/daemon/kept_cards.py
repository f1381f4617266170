"""Which cards the scheduler keeps for a job that does not fit yet."""

from gpuq.scheduler.plan import finished_round
from gpuq.scheduler.snapshot import Snapshot


def kept_cards(snapshot: Snapshot, now: float) -> dict[int, int]:
    """By card, the first job that it is kept for."""
    if snapshot.paused or not snapshot.backlog:
        return {}
    return {index: each.job.id for each in reversed(finished_round(snapshot, now).reservations) for index in each.cards}
