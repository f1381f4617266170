"""New jobs and sweeps."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.dependencies import never_runs
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.lookup import Lookup, job_of
from gpuq.daemon.queue_counters import environment_key
from gpuq.daemon.requests.admit import Admission, check_name
from gpuq.daemon.requests.change import JobChanges, amended
from gpuq.daemon.requests.reruns import Reruns
from gpuq.daemon.scheduler import Scheduler
from gpuq.daemon.state import DaemonState
from gpuq.daemon.views import ViewerFor
from gpuq.errors import Refused, Unavailable
from gpuq.host.processes import ProcessId, owner_of, read_process
from gpuq.models.job import Job
from gpuq.models.request import Grid
from gpuq.models.spec import JobOptions
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.protocol import Amendment, Rerun, Submit, Submitted
from gpuq.scheduler.estimator import program_name
from gpuq.store.records import Store
from gpuq.text import printable


@dataclass
class Submissions:
    journal: Journal
    state: DaemonState
    job_table: JobTable
    lookup: Lookup
    scheduler: Scheduler
    cluster: Cluster
    admission: Admission
    changes: JobChanges
    viewer_for: ViewerFor

    async def submit(self, caller: Caller, request: Submit) -> Submitted:
        resources, now = self.admission.requested_resources(caller, request), time.time()
        options = request.given(JobOptions)
        options["name"] = (
            check_name(request.name) if request.name else printable(program_name(request.command.argv))[:100]
        )
        job = Job(
            **options,
            id=0,
            account=caller.account,
            resources=resources,
            command=request.command.but(limits=caller.limits or {}),
            environment="",
            submitted_at=now,
            queued_at=now,
            holder=_holder(caller, request),
            state=State.HELD if request.held else State.QUEUED,
        )
        return await self._enqueue(caller, job, request.environment, request.grid, request.max_running, request.dry_run)

    async def rerun(self, caller: Caller, request: Rerun) -> Submitted:
        subject, reruns = await self.lookup.find(request.id), Reruns()
        if not request.dependents:
            return await self._rerun(caller, subject, request)
        # All of the history is read, because `edit --after` lets a job wait for a later one.
        await reruns.read(self.journal, range(1, (read_to := self.state.last_id) + 1))
        behind = reruns.cancelled_behind(subject.id, caller.account.uid)
        first = await self._rerun(caller, subject, request, reruns)
        dependents, left_out = {}, []
        for any_id in behind:
            try:
                await reruns.read(self.journal, range(read_to + 1, (read_to := self.state.last_id) + 1))
                subject = await self.lookup.find(any_id)
                partly_done = isinstance(subject, Sweep) and subject.count(State.SUCCEEDED) > 0
                plain = Rerun(
                    id=any_id, amendment=Amendment(), failed_only=partly_done, environment=request.environment
                )
                dependents[any_id] = await self._rerun(caller, subject, plain, reruns)
            except (Refused, Unavailable) as error:
                left_out.append(f"Job {any_id} is left out. {error}")
        return first.but(dependents=dependents, left_out=tuple(left_out))

    async def _in_order(self, subject: Job | Sweep, request: Rerun, reruns: Reruns | None) -> Job:
        """The job, waiting for the latest runs of those of its dependencies that the request does not replace."""
        job, given = job_of(subject), request.amendment
        named = {*given.after, *given.after_any}
        job = job.but(
            after=() if given.after or request.no_after else tuple(set(job.after) - named),
            after_any=() if given.after_any or request.no_after else tuple(set(job.after_any) - named),
            after_failure=() if request.no_after else tuple(set(job.after_failure) - named),
        )
        if not (needs := job.after + job.after_any):
            return job
        if not reruns:
            await (reruns := Reruns()).read(self.journal, range(min(needs), self.state.last_id + 1))
        has_run = subject.count(State.CANCELLED) < subject.size if isinstance(subject, Sweep) else bool(job.attempts)
        return reruns.follow(job, has_run, await self.cluster.find_elsewhere(needs))

    async def _rerun(
        self, caller: Caller, subject: Job | Sweep, request: Rerun, reruns: Reruns | None = None
    ) -> Submitted:
        old, now = job_of(subject), time.time()
        if not caller.owns(old):
            raise Refused(f"Job {old.id} is {old.account.name}'s: only they can run it again.")
        if old.holder:
            raise Refused(f"Job {old.id} ran in a terminal or a notebook: start it there again.")
        if not subject.ended_at and not (request.failed_only and isinstance(subject, Sweep)):
            raise Refused(f"Job {old.id} has not ended: change it with `gpuq edit {old.id}`, or cancel it first.")
        grid, max_running = None, None
        if isinstance(subject, Sweep):
            await self.journal.synced()
            grid = await self.journal.read(lambda store: _grid_again(store, subject.id, request.failed_only))
            max_running = request.amendment.max_running or subject.max_running
        if request.failed_only and (not grid.size if grid else old.state is State.SUCCEEDED):
            raise Refused(f"Nothing of job {old.id} has failed: leave out --failed to run it again anyway.")
        afresh: dict[str, Any] = {
            "state": State.HELD if request.amendment.hold else State.QUEUED,
            "attempts": (),
            "dropped": None,
            "result": None,
            "ended_at": None,
            "sweep": None,
            "front": False,
            "held_by": None,
            "trouble": None,
            "rerun_of": old.rerun_of or old.id,
            # The user has probably edited the code on purpose, so its old checksums are dropped.
            "command": old.command.but(
                watched=tuple(file if file.copied else file.but(checksum=None) for file in old.command.watched),
                limits=caller.limits or old.command.limits,  # an administrator may have lowered them since
            ),
        }
        job = await self._in_order(subject, request, reruns)
        job = job.but(**afresh, account=caller.account, submitted_at=now, queued_at=now)
        environment = await self.journal.read(lambda store: store.environment(old.environment))
        environment = request.environment if environment is None else environment
        return await self._enqueue(caller, amended(job, request.amendment, caller), environment, grid, max_running)

    async def _enqueue(
        self,
        caller: Caller,
        job: Job,
        environment: Mapping[str, str],
        grid: Grid | None,
        max_running: int | None,
        dry_run: bool = False,
    ) -> Submitted:
        text = json.dumps(environment, sort_keys=True).encode()
        job = job.but(id=0, route=None, environment=environment_key(job.account.uid, text))
        job = await self.admission.admit_new(job, grid, len(text))
        ids, needs = 1 + (grid.size if grid else 0), job.needs
        elsewhere = await self.cluster.find_elsewhere(needs)
        drawn = None if dry_run else await self.cluster.draw_ids(ids)
        needed = await self.lookup.find_all(any_id for any_id in needs if any_id not in elsewhere)
        if dry_run:
            return Submitted(size=grid.size if grid else None)

        job_table = self.job_table
        if job.environment not in job_table.counters.environments or job.environment not in self.journal.environments:
            self.journal.changes.environments[job.environment] = text
        job_table.single_out(needed)
        needed |= self.cluster.add_stubs(elsewhere, job)
        job = job.but(id=self.state.take_ids(job.account.uid, ids, drawn))
        if grid:
            job_table.add_sweep(Sweep(id=job.id, template=job, size=grid.size, max_running=max_running), grid)
        else:
            job_table.put(job)
        wanted_to_succeed = set(job.after)
        for any_id in job.after + job.after_failure:
            subject = needed[any_id]
            state = subject.result if isinstance(subject, Sweep) else subject.state
            if state and state.ended and (state is State.SUCCEEDED) != (any_id in wanted_to_succeed):
                job_table.withdraw(job.id, never_runs(any_id, state))
                break
        # The scheduler runs now, so that one transaction stores the job and starts it.
        self.scheduler.step()
        await self.scheduler.allowances.made_way(attached=job.holder is not None)
        if not await self.journal.synced():
            self.changes.end(job.id, "it could not be stored in time")
            raise Unavailable("Redis does not answer, so the job was withdrawn: submit it again later.")
        return self._describe(caller, await self.lookup.find(job.id))

    def _describe(self, caller: Caller, subject: Job | Sweep) -> Submitted:
        shown = self.viewer_for(caller).shown(subject, detail=False)
        view = shown.subject
        return Submitted(
            id=view.id,
            state=view.state,
            size=shown.sweep.size if shown.sweep else None,
            gpus=shown.job.gpus if shown.job and shown.job.started_at else None,
            host=shown.job.host if shown.job else None,
            message=view.message,
            instead=shown.job.instead if shown.job else None,
            log=shown.job.log if shown.job else None,
            snapshot=job_of(subject).command.snapshot,
        )


def _holder(caller: Caller, request: Submit) -> ProcessId | None:
    if not request.command.attached:
        return None
    if request.grid:
        raise Refused("A sweep cannot run in one terminal: queue it with `gpuq submit`.")
    process = read_process(caller.pid)
    if not process or owner_of(caller.pid) != caller.account.uid:
        raise Refused("The daemon cannot see this process, so it could not watch it: use `gpuq submit`.")
    return process.id


def _grid_again(store: Store, sweep_id: int, failed_only: bool) -> Grid:
    if not (found := store.sweep_around(sweep_id)):
        raise Refused(f"Sweep {sweep_id} is no longer in the history: submit it again.")
    sweep, grid = found
    if not failed_only:
        return grid
    states, unsuccessful = store.states(sweep.member_ids), (State.FAILED, State.CANCELLED)
    only = tuple(
        grid.combination(position)
        for position, job_id in enumerate(sweep.member_ids)
        if (states.get(job_id) if sweep.has_record(job_id) else sweep.template.state) in unsuccessful
    )
    if len(only) < sum(map(sweep.count, unsuccessful)):
        raise Refused(f"Some failed jobs of sweep {sweep_id} are no longer in the history: leave out --failed.")
    return grid.but(only=only)
