"""Fair share: each user's recent GPU use, which decides whose job goes first."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuq.models.settings import Scheduling
from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.snapshot import Card, RecentUse, RunningJob, Snapshot

# What a user holds now counts as if they had already had it for this long.
AHEAD_S = 3600
FORGOTTEN_GPU_S = 1e-3
# Jobs pause for anyone's short jobs until those have used this many times `short` of a card, whatever others have used.
SHORT_ALLOWANCE = 4


def shares(
    cards: Sequence[Card], running: Sequence[RunningJob], preemptible_percent: int = 100
) -> defaultdict[str, float]:
    """How many GPUs, in fractions, each user holds now, inside the queue or outside it."""
    held: defaultdict[str, float] = defaultdict(float)
    for card in cards:
        if not card.capacity_mib:
            continue
        for job in running:
            if (card.index in job.gpus or card.index in job.used_mib) and not _lends(job):
                share = 1 if card.one_process else held_mib(job, card) / card.capacity_mib
                held[job.user] += share * (preemptible_percent / 100 if job.resources.preemptible else 1)
        for outsider in card.outsiders:
            if outsider.user is not None:
                # A busy outsider shuts out whole-card jobs however little memory it holds.
                held[outsider.user] += max(outsider.mib / card.capacity_mib, outsider.util / 100)
    return held


def _lends(job: RunningJob) -> bool:
    """A job that was paused by hand still keeps its room from long jobs, so it is charged for what it holds."""
    return job.pause is not None and job.pause.held_mib is not None and job.pause.for_job is not None


def is_within_share(user: str, snapshot: Snapshot) -> bool:
    """Whether the user's short jobs alone have had no more than the mean use of everyone who has a job.

    Only then do they go first, so chopping work into short jobs wins no more than a fair share.
    """
    if not (use := snapshot.recent.short_use.get(user)):
        return True
    people = {user, *snapshot.backlog.users(), *(job.user for job in snapshot.running)}
    return use * len(people) < sum(snapshot.recent.use.get(person, 0) for person in people)


def has_short_allowance(user: str, snapshot: Snapshot) -> bool:
    little = snapshot.recent.short_use.get(user, 0) < SHORT_ALLOWANCE * snapshot.rules.short_s
    return little or is_within_share(user, snapshot)


def standings(snapshot: Snapshot) -> defaultdict[str, float]:
    """Each user's recent use plus what they hold now, in GPU-seconds. The lowest goes first."""
    standing: defaultdict[str, float] = defaultdict(float, snapshot.recent.use)
    for user, share in shares(snapshot.cards, snapshot.running, snapshot.rules.preemptible_percent).items():
        standing[user] += share * AHEAD_S
    return standing


def advanced(
    recent: RecentUse, cards: Sequence[Card], running: Sequence[RunningJob], now: float, rules: Scheduling
) -> RecentUse:
    """Charges for the time since `recent.at`, as if `running` had run throughout it."""
    last_starts, last_short_starts = dict(recent.last_starts), dict(recent.last_short_starts)
    for job in running:
        if job.short:
            last_short_starts[job.user] = max(job.started_at, last_short_starts.get(job.user, 0))
        elif not job.resources.preemptible:
            size = len(job.gpus), job.reserved_mib // 1024 * 1024 if job.reserved_mib else math.inf
            last_starts[size] = max(job.started_at, last_starts.get(size, 0))
    elapsed = max(0, now - recent.at)
    rate = math.log(2) / rules.half_life_s
    faded = -math.expm1(-rate * elapsed)

    def charged(before: Mapping[str, float], held: Mapping[str, float]) -> dict[str, float]:
        use = {user: seconds * (1 - faded) for user, seconds in before.items() if seconds > FORGOTTEN_GPU_S}
        for user, share in held.items() if elapsed else ():
            use[user] = use.get(user, 0) + share * faded / rate
        return use

    short = [job for job in running if job.short and now - job.started_at <= elapsed + rules.short_s]
    bare = [replace(card, outsiders=()) for card in cards] if short else []
    return RecentUse(
        at=now,
        use=charged(recent.use, shares(cards, running, rules.preemptible_percent)),
        short_use=charged(recent.short_use, shares(bare, short)),
        last_starts=last_starts,
        last_short_starts=last_short_starts,
    )
