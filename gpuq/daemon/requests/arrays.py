"""The request that groups an array's jobs, so that a listing need not read each one."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuq.daemon.caller import Caller
from gpuq.daemon.requests.search import Searches
from gpuq.errors import Unavailable
from gpuq.models.arrays import ArrayGroups, GroupArray, JobGroup
from gpuq.models.request import ARRAY_PARAMETER, PLACEHOLDER, Grid
from gpuq.models.search import Criteria
from gpuq.models.states import State
from gpuq.protocol import MAX_OFFSET, Search


@dataclass
class Arrays:
    searches: Searches

    async def group(self, caller: Caller, request: GroupArray) -> ArrayGroups:
        journal = self.searches.journal
        if journal.problem or not await journal.synced():
            raise Unavailable("An array's jobs cannot be listed while Redis does not answer: try again soon.")
        if not (found := await journal.read(lambda store: store.sweep_around(request.id))):
            return ArrayGroups()
        sweep, grid = found
        if not (indices := _indices(grid)) or PLACEHOLDER.search(sweep.template.name):
            return ArrayGroups()
        early = {sweep.member_ids[position] for position in sweep.made_early}
        unmade = [job_id for job_id in sweep.member_ids[sweep.made :] if job_id not in early]
        candidates: list[tuple[State, Sequence[int]]] = [(sweep.template.state, unmade)]
        if request.succeeded:
            criteria = Criteria(sweep=sweep.id, states=(State.SUCCEEDED,), names=(sweep.template.name,))
            hits = await self.searches.search(caller, Search(criteria=criteria, limit=MAX_OFFSET, ids_only=True))
            candidates.append((State.SUCCEEDED, hits.ids))
        groups = []
        for state, ids in (candidate for candidate in candidates if candidate[1]):
            page = await self.searches.search(caller, Search(criteria=Criteria(ids=(min(ids),), states=(state,))))
            # One that has been changed since the sweep was read no longer stands for the others.
            if page.jobs and (state is State.SUCCEEDED or not page.jobs[0].attempt):
                by_id = {job_id: indices[job_id - sweep.id - 1] for job_id in ids}
                groups.append(JobGroup(first=page.jobs[0], indices=by_id))
        return ArrayGroups(groups=tuple(groups))


def _indices(grid: Grid) -> list[int]:
    """By position. Empty unless the sweep is an array and nothing more."""
    if grid.commands or list(grid.parameters) != [ARRAY_PARAMETER]:
        return []
    values = grid.parameters[ARRAY_PARAMETER]
    if grid.only is not None:
        values = tuple(values[combination] for combination in grid.only)
    return list(map(int, values)) if all(value.isdecimal() and len(value) < 19 for value in values) else []
