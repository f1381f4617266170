"""Finds the job or sweep that an id names, in memory or in the history."""

from collections.abc import Iterable, Sequence
from functools import partial

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.errors import Refused
from gpuq.models.job import Job
from gpuq.models.sweep import Sweep
from gpuq.store.records import Store


def job_of(subject: Job | Sweep) -> Job:
    return subject.template if isinstance(subject, Sweep) else subject


def named_or_latest(daemon: Daemon, caller: Caller, any_id: int | None) -> int:
    if found := any_id or daemon.state.latest.get(caller.account.uid):
        return found
    raise Refused("You have submitted no job yet: give the id of one from `gpuq status`.")


async def find(daemon: Daemon, any_id: int) -> Job | Sweep:
    return (await find_all(daemon, [any_id]))[any_id]


async def find_all(daemon: Daemon, ids: Iterable[int]) -> dict[int, Job | Sweep]:
    """All as they are on return. What has ended never changes, so only the rest is looked up again."""
    wanted = dict.fromkeys(ids)
    if unknown := [any_id for any_id in wanted if any_id > daemon.state.last_id]:
        raise Refused(f"There is no job {unknown[0]}: `gpuq status` lists the jobs.")
    ended: dict[int, Job | Sweep] = {}
    while True:
        found = {any_id: subject for any_id in wanted if (subject := ended.get(any_id) or _at_hand(daemon, any_id))}
        if not (missing := [any_id for any_id in wanted if any_id not in found]):
            return found
        ended |= await daemon.journal.read(partial(_stored, missing))
        if any(any_id not in ended for any_id in missing):
            await daemon.journal.synced()  # the end of its sweep may not be stored yet
            ended |= await daemon.journal.read(partial(_stored, missing))
        if gone := [any_id for any_id in missing if any_id not in ended]:
            raise Refused(f"Job {gone[0]} is no longer in the history: its log may still be there.")


def _at_hand(daemon: Daemon, any_id: int) -> Job | Sweep | None:
    job_table = daemon.job_table
    job = job_table.jobs.get(any_id) or job_table.recent_jobs.get(any_id) or daemon.journal.unsaved(any_id)
    return job or job_table.sweeps.get(any_id) or job_table.recent_sweeps.get(any_id) or job_table.unmade(any_id)


def _stored(ids: Sequence[int], store: Store) -> dict[int, Job | Sweep]:
    found: dict[int, Job | Sweep] = {job.id: job for job in store.jobs(ids) if job.ended_at}
    around = None
    for any_id in sorted(set(ids) - found.keys()):
        if not (around and any_id in around[0].member_ids):
            around = store.sweep_around(any_id)
        if not (around and around[0].ended_at):
            break
        sweep, grid = around
        if any_id == sweep.id:
            found[any_id] = sweep
        elif not sweep.has_record(any_id):
            found[any_id] = sweep.member(grid, any_id)
    return found
