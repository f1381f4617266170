"""Requests that read one job or sweep, or the history."""

import asyncio
import shlex
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuq.daemon.accounting import Accounting
from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.journal import Journal
from gpuq.daemon.lookup import Lookup
from gpuq.daemon.state import DaemonState
from gpuq.daemon.views import ViewerFor
from gpuq.errors import Refused, Unavailable
from gpuq.models.accounting import Report, Totals
from gpuq.models.job import Job, job_or_stub
from gpuq.models.request import Grid
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.models.timeline import AllocationIntervals, GpuSamples
from gpuq.models.views import Member, Members, Samples, Shown
from gpuq.protocol import ListMembers, ReadGpuSamples, ReadIntervals, ReadReport, ReadSamples, ReadTotals, Show, Wait
from gpuq.store.records import Store
from gpuq.store.samples import SampleFiles, thin

HEARTBEAT_S = 5
PROGRESS_EVERY_S = 0.1
SAMPLES_PAGE, MEMBERS_PAGE = 500, 500

# By id: events that are set whenever that job or sweep changes, each with the pid of the client that waits.
type Watchers = defaultdict[int, dict[asyncio.Event, int]]


@dataclass
class Queries:
    journal: Journal
    state: DaemonState
    lookup: Lookup
    attempts: Attempts
    accounting: Accounting
    samples: SampleFiles
    viewer_for: ViewerFor
    watchers: Watchers

    async def show(self, caller: Caller, request: Show) -> Shown:
        subject = await self.lookup.find(self.state.named_or_latest(caller.account.uid, request.id))
        return self.viewer_for(caller.for_viewing(request)).shown(subject, not request.brief)

    async def wait(self, caller: Caller, request: Wait) -> AsyncGenerator[Shown]:
        any_id, changed = self.state.named_or_latest(caller.account.uid, request.id), asyncio.Event()
        self.watchers[any_id][changed] = caller.pid
        try:
            while True:
                changed.clear()
                subject = await self.lookup.find(any_id)
                yield self.viewer_for(caller).shown(subject, detail=False)
                if subject.ended_at:
                    return
                if isinstance(subject, Sweep):
                    await asyncio.sleep(PROGRESS_EVERY_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), HEARTBEAT_S)
        finally:
            del self.watchers[any_id][changed]
            if not self.watchers[any_id]:
                del self.watchers[any_id]

    async def read_samples(self, caller: Caller, request: ReadSamples) -> AsyncGenerator[Samples]:
        subject = await self.lookup.find(self.state.named_or_latest(caller.account.uid, request.id))
        if isinstance(subject, Sweep):
            ids = subject.member_ids
            raise Refused(f"{subject.id} is a sweep: give the id of one of its jobs, {ids[0]} to {ids[-1]}.")
        viewer = self.viewer_for(caller.for_viewing(request))
        job, attempts = viewer.lines([subject])[0], viewer.attempts_of(subject)
        rows = await asyncio.to_thread(self.samples.read, subject.id)
        if request.rows:
            rows = await asyncio.to_thread(thin, rows, request.rows)
        for start in range(0, len(rows) or 1, SAMPLES_PAGE):
            yield Samples.model_construct(job=job, attempts=attempts, rows=tuple(rows[start : start + SAMPLES_PAGE]))
            await asyncio.sleep(0)

    async def list_members(self, caller: Caller, request: ListMembers) -> AsyncGenerator[Members]:
        sweep_id = request.id
        sweep = await self.lookup.find(sweep_id)
        # This follows the look-up, so that every record that the sweep counts has been stored.
        if self.journal.problem or not await self.journal.synced():
            raise Unavailable("A sweep's jobs cannot be listed while Redis does not answer: try again soon.")
        found = await self.journal.read(lambda store: store.sweep_around(sweep_id))
        if not (found and isinstance(sweep, Sweep)):
            raise Refused(f"The history has no sweep {sweep_id}: `gpuq status` lists the sweeps.")
        grid = found[1] if caller.may_see(sweep.template) else None
        ids = await self._failed_first(sweep, request.first) if request.first else sweep.member_ids
        for start in range(0, len(ids), MEMBERS_PAGE):
            page = ids[start : start + MEMBERS_PAGE]
            recorded = list(filter(sweep.has_record, page))
            stored = {job.id: job for job in await self.journal.read(partial(Store.jobs, ids=recorded))}
            yield Members(
                jobs=tuple(
                    self._member(job_id, stored.get(job_id, sweep.template), _values(sweep, grid, job_id))
                    for job_id in page
                    if job_id in stored or not sweep.has_record(job_id)  # the rest have left the history
                )
            )
            await asyncio.sleep(0)

    async def _failed_first(self, sweep: Sweep, limit: int) -> Sequence[int]:
        ids, failed = sweep.member_ids, list[int]()
        for start in range(0, len(ids), MEMBERS_PAGE):
            if len(failed) >= min(limit, sweep.ended.get(State.FAILED, 0)):
                break
            failed += await self.journal.read(partial(Store.failed, ids=ids[start : start + MEMBERS_PAGE]))
        return list(dict.fromkeys([*failed, *ids[:limit]]))[:limit]

    def _member(self, job_id: int, job: Job, values: str) -> Member:
        fields: dict[str, Any] = {"state": job_or_stub(job).state}
        if job.ended_at and job.result:
            fields |= {"reason": job.result.reason, "exit_code": job.result.exit_code}
        if job.attempts and not job.state.waiting:
            usage = run.control.usage if (run := self.attempts.by_job.get(job_id)) else job.attempt.usage
            run_s = job.attempt.seconds(time.time())
            fields |= {"peak_mem_mib": usage.peak_mem_mib, "peak_partial": usage.peak_is_partial(run_s), "run_s": run_s}
        return Member(id=job_id, values=values, **fields)

    async def read_report(self, caller: Caller, request: ReadReport) -> Report:
        self.accounting.save()  # so that what is reported outlives a crash
        await self.journal.synced(1)  # a new daemon's first copy of the totals may be on its way
        earlier = await self.journal.read(lambda store: store.history.totals_at(time.time() - request.last_s))
        later = self.accounting.totals(self.attempts.all, time.time())
        return Report.between(earlier or later, later, request.user)

    async def read_totals(self, caller: Caller, request: ReadTotals) -> Totals:
        return await self.accounting.published_totals(self.attempts.all)

    async def read_intervals(self, caller: Caller, request: ReadIntervals) -> AllocationIntervals:
        until, running = request.until or time.time(), set(self.attempts.by_job)  # they may end during the read
        found = await self.accounting.intervals(self.attempts.all, until - request.last_s, until)
        viewer = self.viewer_for(caller)
        cards, host = viewer.snapshot.cards, viewer.cluster.name
        return found.but(
            pruned=tuple(
                job_id for job_id in found.pruned if not (job_id in running or viewer.job_table.record(job_id))
            ),
            gpus=tuple(card.index for card in cards),
            host=host,
            bookings=tuple(self.state.booking_views(cards, host)),
        )

    async def read_gpu_samples(self, caller: Caller, request: ReadGpuSamples) -> GpuSamples:
        later = tuple(sample for sample in self.accounting.gpu_samples if sample.at > request.after)
        return GpuSamples.model_construct(gpu_samples=later)


def _values(sweep: Sweep, grid: Grid | None, job_id: int) -> str:
    if not grid:
        return ""
    position = job_id - sweep.id - 1
    if grid.commands:
        return shlex.join(grid.argv_at(position, ()))
    return " ".join(f"{name}={value}" for name, value in reversed(grid.values_at(position).items()))
