"""Why jobs wait, from the same round that would start them."""

from __future__ import annotations

from collections.abc import Iterable

from gpuq.policy.admission import gpu_quota
from gpuq.policy.fairshare import standings
from gpuq.policy.plan import Obstacle, Round
from gpuq.policy.sizing import need_of
from gpuq.policy.snapshot import Explanation, Snapshot, Waiting
from gpuq.text import name_gpus
from gpuq.units import format_room, format_size


def queue_order(snapshot: Snapshot, now: float, limit: int) -> list[Waiting]:
    standing = standings(snapshot)
    jobs = [
        (not job.front, place, standing[user], job.id, job)
        for user in snapshot.backlog.users()
        for place, job in enumerate(snapshot.backlog.first(user, limit))
    ]
    return [entry[-1] for entry in sorted(jobs)[:limit]]


def explain(snapshot: Snapshot, now: float, job_ids: Iterable[int], detail: bool) -> dict[int, Explanation]:
    state = Round(snapshot, now)
    jobs = [job for job in map(snapshot.backlog.get, job_ids) if job]
    return {job.id: Explanation(reason=snapshot.paused or _reason(job, state)) for job in jobs}


def _reason(job: Waiting, state: Round) -> str:
    need = need_of(job, state.snapshot)
    found = state.place(job, need)
    if found is Obstacle.KEPT and state.keep:
        return f"{name_gpus(state.keep.gpus)} are kept for job {state.keep.job.id}"
    if found is Obstacle.QUOTA:
        return f"quota: {gpu_quota(job.user, job.groups, state.snapshot.rules)} GPUs at once"
    if found is Obstacle.ROOM and need.mib:
        most = max((slot.room_mib for slot in state.box.slots_for(job)), default=0)
        return f"needs {format_size(need.mib)}; the most free is {format_room(most)}"
    return f"waits for {found.name.lower()}" if isinstance(found, Obstacle) else "starting"
