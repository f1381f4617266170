"""Which cards the scheduler keeps for a job that does not fit yet."""

from collections import deque

from gpuq.scheduler.plan import Round
from gpuq.scheduler.snapshot import Snapshot


def kept_cards(snapshot: Snapshot, now: float) -> dict[int, int]:
    """By card, the first job that it is kept for."""
    if snapshot.paused or not snapshot.backlog:
        return {}
    state = Round(snapshot, now)
    deque(state.starts(), maxlen=0)  # the reservations are made as the round goes through the jobs
    return {index: each.job.id for each in reversed(state.reservations) for index in each.cards}
