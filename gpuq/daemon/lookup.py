"""Finds the job or sweep that an id names, in memory or in the history."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.state import DaemonState
from gpuq.errors import Refused
from gpuq.models.job import Job
from gpuq.models.sweep import Sweep
from gpuq.protocol import MAX_LISTED
from gpuq.store.records import Store


@dataclass
class Lookup:
    journal: Journal
    state: DaemonState
    job_table: JobTable

    async def find(self, any_id: int) -> Job | Sweep:
        """For a job that has left this host, this is the record of its stub."""
        return (await self.find_all([any_id]))[any_id]

    async def find_all(self, ids: Iterable[int]) -> dict[int, Job | Sweep]:
        wanted = dict.fromkeys(ids)
        if unknown := [any_id for any_id in wanted if any_id > self.state.last_id]:
            raise Refused(f"There is no job {unknown[0]}: `gpuq status` lists the jobs.")
        found = await self.find_those_left(wanted)
        if gone := [any_id for any_id in wanted if any_id not in found]:
            raise Refused(f"Job {gone[0]} is no longer in the history: its log may still be there.")
        return found

    async def find_those_left(self, wanted: Collection[int]) -> dict[int, Job | Sweep]:
        """Returns each as it is now. Reading the history takes time, so open jobs are looked up again after it."""
        ended, gone = dict[int, Job | Sweep](), set[int]()
        while True:
            found = {any_id: subject for any_id in wanted if (subject := ended.get(any_id) or self._in_memory(any_id))}
            if not (missing := [any_id for any_id in wanted if any_id not in found and any_id not in gone]):
                return found
            ended |= await self.journal.read(partial(_stored, missing))
            if any(any_id not in ended for any_id in missing):
                await self.journal.synced()  # the end of its sweep may not be stored yet
                ended |= await self.journal.read(partial(_stored, missing))
            gone.update(any_id for any_id in missing if any_id not in ended)

    def _in_memory(self, any_id: int) -> Job | Sweep | None:
        job_table = self.job_table
        job = job_table.record(any_id) or job_table.recent_jobs.get(any_id)
        return job or job_table.sweeps.get(any_id) or job_table.recent_sweeps.get(any_id) or job_table.unmade(any_id)


def job_of(subject: Job | Sweep) -> Job:
    return subject.template if isinstance(subject, Sweep) else subject


def _stored(ids: Sequence[int], store: Store) -> dict[int, Job | Sweep]:
    found: dict[int, Job | Sweep] = {job.id: job for job in store.jobs(ids) if job.ended_at}
    around, misses = None, 0
    for any_id in sorted(set(ids) - found.keys()):
        if not (around and any_id in around[0].member_ids):
            around = store.sweep_around(any_id)
        if not (around and around[0].ended_at):
            # Each costs a round trip. A page of a search has no more, and other requests are refused at the first.
            if (misses := misses + 1) > MAX_LISTED:
                break
            continue
        sweep, grid = around
        if any_id == sweep.id:
            found[any_id] = sweep
        elif not sweep.has_record(any_id):
            found[any_id] = sweep.member(grid, any_id)
    return found
