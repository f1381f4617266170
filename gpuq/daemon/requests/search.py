"""The request that finds jobs, whether they wait, run or have ended."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuq.daemon.caller import Caller
from gpuq.daemon.journal import TIMEOUT_S, Journal
from gpuq.daemon.lookup import Lookup
from gpuq.daemon.views import ViewerFor
from gpuq.errors import Refused, Unavailable
from gpuq.models.found import Found, FoundJob
from gpuq.models.job import Job
from gpuq.models.request import SWEEP_PREFIX, Grid
from gpuq.models.sweep import Sweep
from gpuq.protocol import MAX_LISTED, Search
from gpuq.store.records import Store
from gpuq.store.search_index import Hits, Query


@dataclass
class Searches:
    journal: Journal
    lookup: Lookup
    viewer_for: ViewerFor

    async def search(self, caller: Caller, request: Search) -> Found:
        if request.limit > MAX_LISTED and not request.ids_only:
            raise Refused(f"A page holds at most {MAX_LISTED} jobs: ask for them in parts.")
        caller = caller.for_viewing(request)
        ids, total = await self._hits(caller, request)
        if request.ids_only:
            return Found(ids=tuple(ids), total=total)
        subjects = await self.lookup.find_those_left(ids)
        visible = (job for job in subjects.values() if isinstance(job, Job) and caller.may_see(job))
        sweep_ids = {job.sweep for job in visible if job.sweep and job.variables}
        grids = {sweep_id: grid for sweep_id in sweep_ids if (grid := self.lookup.job_table.grids.get(sweep_id))}
        if ended := sweep_ids - grids.keys():
            grids |= await self.journal.read(partial(_stored_grids, ended))
            # Open jobs may have started or ended meanwhile.
            subjects |= await self.lookup.find_those_left([each.id for each in subjects.values() if not each.ended_at])
        jobs = [job for job in map(subjects.get, ids) if isinstance(job, Job)]
        sweeps = [sweep for sweep in map(subjects.get, ids) if isinstance(sweep, Sweep)]
        viewer = self.viewer_for(caller)
        return Found(
            ids=tuple(ids),
            jobs=tuple(map(partial(_found, caller, grids), jobs, viewer.line_fields(jobs), strict=True)),
            sweeps=tuple(viewer.sweeps(sweeps)),
            total=total,
        )

    async def _hits(self, caller: Caller, request: Search) -> Hits:
        if self.journal.problem or not await self.journal.synced():
            raise Unavailable("Jobs cannot be searched while Redis does not answer: try again soon.")
        criteria = request.criteria
        own_only = criteria.mine or (criteria.folder is not None and not caller.is_admin)
        query = Query(criteria, caller.account.uid if own_only else None, request.before, request.offset, request.limit)
        assert self.journal.store.index
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.wrap_future(self.journal.store.index.search(query))
        except TimeoutError:
            raise Unavailable("The history is still being indexed: try again in a minute.") from None


def _stored_grids(ids: Collection[int], store: Store) -> dict[int, Grid]:
    return {sweep.id: grid for sweep, grid in filter(None, map(store.sweep_around, ids))}


def _found(caller: Caller, grids: dict[int, Grid], job: Job, fields: dict[str, Any]) -> FoundJob:
    if job.variables and (index := job.array_index):
        fields["array_index"] = int(index)
    fields |= {"mine": caller.owns(job), "rerun_of": job.rerun_of}
    if caller.may_see(job):
        fields["copies"] = tuple(filter(None, (job.command.script and job.command.script.path, job.command.snapshot)))
        log = None if job.command.attached else job.log
        fields |= {"argv": job.command.argv, "folder": job.command.folder, "log": log, "error_log": job.error_log}
        fields["parameters"] = _parameters(job, grids.get(job.sweep or 0))
    return FoundJob(**fields)


def _parameters(job: Job, grid: Grid | None) -> dict[str, str]:
    if grid and job.sweep:
        return dict(reversed(grid.values_at(job.id - job.sweep - 1).items()))
    # Its sweep is on another host, or it is the rerun of one member. Its variables keep the values.
    prefixed = {name: value for name, value in job.variables.items() if name.startswith(SWEEP_PREFIX)}
    return {name.removeprefix(SWEEP_PREFIX).lower(): value for name, value in prefixed.items()}
