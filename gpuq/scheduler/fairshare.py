"""Fair share: each user's recent GPU use, which decides whose job goes first."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.snapshot import Card, RunningJob, Snapshot

# What a user holds now counts as if they had already had it for this long.
AHEAD_S = 3600
FORGOTTEN_GPU_S = 1e-3


def shares(cards: Sequence[Card], running: Sequence[RunningJob]) -> defaultdict[str, float]:
    """How many GPUs, in fractions, each user holds now, inside the queue or outside it."""
    held: defaultdict[str, float] = defaultdict(float)
    for card in cards:
        if not card.capacity_mib:
            continue
        for job in running:
            if card.index in job.gpus or card.index in job.used_mib:
                held[job.user] += 1 if card.one_process else held_mib(job, card) / card.capacity_mib
        for outsider in card.outsiders:
            if outsider.user is not None:
                # A busy outsider shuts out whole-card jobs however little memory it holds.
                held[outsider.user] += max(outsider.mib / card.capacity_mib, outsider.util / 100)
    return held


def standings(snapshot: Snapshot) -> defaultdict[str, float]:
    """Each user's recent use plus what they hold now, in GPU-seconds. The lowest goes first."""
    standing: defaultdict[str, float] = defaultdict(float, snapshot.recent_use)
    for user, share in shares(snapshot.cards, snapshot.running).items():
        standing[user] += share * AHEAD_S
    return standing


class RecentUse:
    """GPU-seconds by user, fading with age."""

    def __init__(self, use: Mapping[str, float], at: float) -> None:
        self.use = dict(use)
        self.at = at

    def advance(self, cards: Sequence[Card], running: Sequence[RunningJob], now: float, half_life_s: float) -> None:
        """Charge for the time since the last call, as if `running` had run throughout it."""
        elapsed, self.at = now - self.at, now
        if elapsed <= 0:
            return
        rate = math.log(2) / half_life_s
        faded = -math.expm1(-rate * elapsed)
        use = {user: seconds * (1 - faded) for user, seconds in self.use.items() if seconds > FORGOTTEN_GPU_S}
        for user, share in shares(cards, running).items():
            use[user] = use.get(user, 0) + share * faded / rate
        self.use = use
