"""When waiting jobs will start, found by planning ahead as if nothing more were submitted."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from gpuq.scheduler.capacity import as_running
from gpuq.scheduler.durations import duration, time_left
from gpuq.scheduler.fairshare import RecentUse
from gpuq.scheduler.plan import plan
from gpuq.scheduler.snapshot import Snapshot

# Errors add up with every job, and so does the cost.
MOST_ROUNDS = 40


def start_times(snapshot: Snapshot, now: float, job_ids: Collection[int]) -> dict[int, float]:
    """A job whose length has no basis is taken never to end, so those that must wait for it get no time."""
    guesses = {job.id: time_left(job, snapshot, now) for job in snapshot.running}
    ends = {job_id: now + guess.seconds for job_id, guess in guesses.items() if guess.founded}
    recent = RecentUse(snapshot.recent_use, now)
    running = list(snapshot.running)
    starts: dict[int, float] = {}
    for _ in range(MOST_ROUNDS):
        for start in plan(replace(snapshot, running=tuple(running), recent_use=recent.use), now, starts):
            job = snapshot.backlog[start.job]
            starts[job.id] = now
            running.append(as_running(job, start.gpus, start.reserved_mib, now))
            if (guess := duration(job, snapshot)).founded:
                ends[job.id] = now + guess.seconds
        if not ends or all(job_id in starts for job_id in job_ids):
            break
        now = min(ends.values())
        recent.advance(snapshot.cards, running, now, snapshot.rules.half_life_s)
        running = [job for job in running if job.id not in ends or ends[job.id] > now]
        ends = {job_id: at for job_id, at in ends.items() if at > now}
    return starts
