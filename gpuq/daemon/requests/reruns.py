"""Works out what a rerun must wait for, and which jobs were cancelled behind a failed one.

All runs of a job share an origin, which is the id of the first. Ended records are never written again, so a job's
reruns are found by reading the records that come after it.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Container
from functools import partial
from graphlib import CycleError, TopologicalSorter

from gpuq.daemon.journal import Journal
from gpuq.errors import Refused, Unavailable
from gpuq.models.job import Job
from gpuq.models.request import Grid
from gpuq.models.states import Reason, State
from gpuq.models.sweep import Sweep
from gpuq.store.records import CHUNK, Store


class Reruns:
    def __init__(self) -> None:
        self._states: dict[int, State] = {}
        self._origins: dict[int, int] = {}  # of each rerun
        self._latest: dict[int, int] = {}  # the latest rerun of each origin
        self._sweeps: dict[int, tuple[Sweep, Grid]] = {}
        self._sweep_ids: list[int] = []  # sorted
        self._ended_elsewhere: set[int] = set()
        self._never_ran: dict[int, Job] = {}  # jobs and sweeps' templates that a dependency cancelled

    async def read(self, journal: Journal, ids: range) -> None:
        if ids and not await journal.synced():
            raise Unavailable("The history cannot be read while Redis does not answer: try again soon.")
        for start in range(0, len(ids), 10 * CHUNK):
            await journal.read(partial(self._read, ids[start : start + 10 * CHUNK]))

    def _read(self, ids: range, store: Store) -> None:
        jobs = store.jobs(ids)
        # The first id can be a member of a sweep whose records all come before it.
        for any_id in {ids[0], *(job.sweep for job in jobs if job.sweep)} - self._sweeps.keys():
            if (found := store.sweep_around(any_id)) and found[0].id not in self._sweeps:
                self._add_sweep(*found)
        for job in jobs:
            self._states[job.id] = job.state
            if job.route and job.route.away and job.ended_at:
                self._ended_elsewhere.add(job.id)
            # A stub with no host of origin has the fields of the job that waits for it, which say nothing about it.
            if not job.sweep and not (job.route and not job.route.origin):
                self._add(job)

    def _add_sweep(self, sweep: Sweep, grid: Grid) -> None:
        self._sweeps[sweep.id] = sweep, grid
        insort(self._sweep_ids, sweep.id)
        self._states[sweep.id] = sweep.result or State.QUEUED
        self._add(sweep.template)
        if origin := sweep.template.rerun_of:
            for position, job_id in enumerate(sweep.member_ids):
                self._add_rerun(job_id, origin + 1 + grid.combination(position))

    def _add(self, job: Job) -> None:
        if job.rerun_of:
            self._add_rerun(job.id, job.rerun_of)
        if job.result and job.result.reason is Reason.DEPENDENCY:
            self._never_ran[job.id] = job

    def _add_rerun(self, any_id: int, origin: int) -> None:
        self._origins[any_id] = origin
        self._latest[origin] = max(any_id, self._latest.get(origin, 0))

    def _origin(self, any_id: int) -> int:
        return self._origins.get(any_id, any_id)

    def _latest_run(self, any_id: int) -> int:
        return max(any_id, self._latest.get(self._origin(any_id), 0))

    def _sweep_with(self, job_id: int) -> Sweep | None:
        place = bisect_right(self._sweep_ids, job_id)
        sweep = self._sweeps[self._sweep_ids[place - 1]][0] if place else None
        return sweep if sweep and job_id in sweep.member_ids else None

    def _state(self, any_id: int) -> State | None:
        """None if this host has no record of it."""
        if any_id not in self._states and (sweep := self._sweep_with(any_id)) and not sweep.has_record(any_id):
            return sweep.template.state
        return self._states.get(any_id)

    def _in_place_of(self, needed: int) -> set[int]:
        """The latest run of a job, or the latest run of each job of a sweep, given as whole sweeps where possible."""
        if needed not in self._sweeps:
            return {self._latest_run(needed)}
        sweep, grid = self._sweeps[needed]
        first = self._origin(needed) + 1
        origins = range(first, first + grid.but(only=None).size)
        runs = {*map(self._latest_run, sweep.member_ids)}
        runs |= {latest for origin in origins if (latest := self._latest.get(origin, 0)) > needed}
        whole = set()
        for sweep_id, (other, _) in self._sweeps.items():
            if runs.issuperset(other.member_ids):
                runs.difference_update(other.member_ids)
                whole.add(sweep_id)
        # Members that have succeeded are left out, so that the list stays short.
        return whole | {run for run in runs if not self._sweep_with(run) or self._state(run) is not State.SUCCEEDED}

    def follow(self, job: Job, has_run: bool, elsewhere: Container[int]) -> Job:
        """The job, waiting for the latest run of all that it waited for. Refuses if one of those has failed."""
        after, after_any = set[int](), set[int]()
        regardless = f"`gpuq rerun {job.id} --no-after` runs it regardless"
        for option, ids, found in (("--after", job.after, after), ("--after-any", job.after_any, after_any)):
            for needed in ids:
                start = f"Job {job.id} runs after job {needed}"
                for run in sorted(runs := self._in_place_of(needed)):
                    state = self._state(run)
                    if run in elsewhere or run in self._ended_elsewhere:
                        raise Refused(
                            f"{start}, whose reruns only another host knows: "
                            f"give {option} with the ids to wait for, or {regardless}."
                        )
                    if found is after and state in (State.FAILED, State.CANCELLED):
                        raise Refused(f"{start}, {self._how_to_repair(needed, run)}, or {regardless}.")
                    if found is after and not state and not has_run:
                        raise Refused(f"{start}, which is no longer in the history: give --after, or {regardless}.")
                    if state:
                        found.add(run)
                if needed in self._sweeps and runs.isdisjoint(self._sweeps):
                    after_any.add(needed)  # so that a later rerun of the whole sweep is followed too
        return job.but(after=tuple(sorted(after)), after_any=tuple(sorted(after_any)))

    def _how_to_repair(self, needed: int, run: int) -> str:
        ending = "failed" if self._state(run) is State.FAILED else "was cancelled"
        which = "which" if run == needed else f"of which job {run}" if needed in self._sweeps else f"whose rerun {run}"
        return f"{which} {ending}: run `gpuq rerun {run}{' --failed' * (run in self._sweeps)}` first"

    def _family(self, any_id: int) -> int:
        """The origin, or the sweep that has the origin as a member."""
        sweep = self._sweep_with(origin := self._origin(any_id))
        return sweep.id if sweep else origin

    def cancelled_behind(self, failed: int, uid: int) -> list[int]:
        """The user's jobs and sweeps that never ran because of this one, each after those that it depends on."""
        dependents: dict[int, list[Job]] = defaultdict(list)
        for job in self._never_ran.values():
            if job.account.uid == uid and self._latest_run(job.id) == job.id and job.id != failed:
                for needed in {*map(self._family, job.after + job.after_any)}:
                    dependents[needed].append(job)
        needs, pending = {failed: set[int]()}, [failed]
        while pending:
            for job in dependents[self._family(needed := pending.pop())]:
                if job.id not in needs:
                    pending.append(job.id)
                needs.setdefault(job.id, set()).update({needed} - {job.id})
        try:
            return list(TopologicalSorter(needs).static_order())[1:]
        except CycleError:
            raise Refused(f"The jobs behind job {failed} wait for each other: rerun them one at a time.") from None
