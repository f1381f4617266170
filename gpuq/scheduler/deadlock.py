"""Finds running jobs that wait for other jobs, which cannot end until they do."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from gpuq.scheduler.plan import Obstacle, Round
from gpuq.scheduler.sizing import need_of
from gpuq.scheduler.snapshot import Snapshot


def deadlocked(
    snapshot: Snapshot, now: float, waits: Mapping[int, Collection[int]], needs: Callable[[int], Collection[int]]
) -> dict[int, int]:
    """Returns each deadlocked running job, with a job that it waits for.

    `waits` has the ids that each running job waits for. `needs` gives the ids that must end before another can: a
    job's dependencies, or a sweep's members.
    """
    empty, stuck = Round(replace(snapshot, running=()), now), set(waits)

    def can_start(job_id: int, state: Round) -> bool:
        job = snapshot.backlog[job_id]
        return not isinstance(state.open_gpus(job, need_of(job, snapshot), 0), Obstacle)

    def never_ends(any_id: int, state: Round) -> bool:
        seen, pending = {any_id}, [any_id]
        while pending:
            if (each := pending.pop()) in stuck:
                return True
            # A job that would not start on an empty machine either, as on a drained card, has another cause.
            if snapshot.backlog.get(each) and not can_start(each, state) and can_start(each, empty):
                return True
            pending += (unseen := set(needs(each)) - seen)
            seen |= unseen
        return False

    while True:
        # Every job that is not stuck will end, and give its room back.
        state = Round(replace(snapshot, running=[job for job in snapshot.running if job.id in stuck]), now)
        blockers = {job_id: [each for each in sorted(waits[job_id]) if never_ends(each, state)] for job_id in stuck}
        if all(blockers.values()):
            return {job_id: blockers[job_id][0] for job_id in sorted(stuck)}
        stuck = {job_id for job_id in stuck if blockers[job_id]}
