"""Requests that change nothing."""

import asyncio
import shlex
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any

from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.job_table import state_of
from gpuq.daemon.monitor import JUST_READ_S
from gpuq.daemon.requests.lookup import find, named_or_latest
from gpuq.daemon.views import Viewer, notices
from gpuq.errors import Refused, Unavailable
from gpuq.host.accounts import group_names
from gpuq.models.accounting import Report, Totals
from gpuq.models.job import Job
from gpuq.models.request import Grid
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.models.timeline import AllocationIntervals, GpuSamples
from gpuq.models.views import Alike, Fit, GpuView, Holding, Lines, Member, Members, Samples, Shown, Status
from gpuq.protocol import (
    Check,
    ListMembers,
    ListWaiting,
    Look,
    ReadGpuSamples,
    ReadIntervals,
    ReadReport,
    ReadSamples,
    ReadTotals,
    Show,
    Viewing,
    Wait,
)
from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.explain import queue_order
from gpuq.scheduler.fit import fit
from gpuq.store.records import Store
from gpuq.store.samples import thin

HEARTBEAT_S = 5
PROGRESS_EVERY_S = 0.1
PAGE = 200
FEWEST_ALIKE, ALIKE_PAGE = 16, 2000
SAMPLES_PAGE, INTERVALS_PAGE, MEMBERS_PAGE = 500, 250, 500
MAX_SWEEPS = 50
_DIFFERENCES = attrgetter("id", "name", "submitted_at")


def _audience(caller: Caller, request: Viewing) -> Caller:
    return ANYONE if request.public else caller


async def show(daemon: Daemon, caller: Caller, request: Show) -> Shown:
    subject = await find(daemon, named_or_latest(daemon, caller, request.id))
    return Viewer(daemon, _audience(caller, request)).shown(subject, not request.brief)


async def wait(daemon: Daemon, caller: Caller, request: Wait) -> AsyncGenerator[Shown]:
    any_id, changed = named_or_latest(daemon, caller, request.id), asyncio.Event()
    daemon.watchers[any_id].add(changed)
    try:
        while True:
            changed.clear()
            subject = await find(daemon, any_id)
            yield Viewer(daemon, caller).shown(subject, detail=False)
            if subject.ended_at:
                return
            if isinstance(subject, Sweep):
                await asyncio.sleep(PROGRESS_EVERY_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    await changed.wait()
    finally:
        daemon.watchers[any_id].discard(changed)
        if not daemon.watchers[any_id]:
            del daemon.watchers[any_id]


async def status(daemon: Daemon, caller: Caller, request: Look) -> Status:
    await daemon.monitor.fresh(daemon.settings.host.sample_every_s)
    caller = _audience(caller, request)
    job_table, viewer = daemon.job_table, Viewer(daemon, caller)

    def wanted(job: Job) -> bool:
        return request.user in (None, job.account.name)

    running = sorted((run.job for run in daemon.attempts.all if wanted(run.job)), key=lambda job: job.id)
    next_up = [job.id for job in queue_order(viewer.snapshot, viewer.now, request.waiting)]
    listed = [
        job_id
        for job_id in next_up
        if job_table.has(job_id) and wanted(job := job_table.jobs[job_id]) and not job.sweep
    ]
    # Each user's first, so that a long queue hides nobody.
    listed += islice(_take_turns(daemon, request.user), 2 * request.waiting)
    waiting = [job_table.jobs[job_id] for job_id in islice(dict.fromkeys(listed), request.waiting)]
    ended = list(islice(filter(wanted, reversed(job_table.recent_jobs.values())), request.ended))[::-1]
    open_sweeps = islice((sweep for sweep in job_table.sweeps.values() if wanted(sweep.template)), MAX_SWEEPS)
    ended_sweeps = [sweep for sweep in job_table.recent_sweeps.values() if wanted(sweep.template)]
    return Status(
        now=viewer.now,
        gpus=tuple(_with_holdings(viewer)),
        jobs=tuple(viewer.lines([*running, *waiting, *ended])),
        sweeps=tuple(viewer.sweeps([*open_sweeps, *ended_sweeps[::-1][: request.ended]])),
        counts=job_table.counters.totals(request.user),
        notices=tuple(notices(daemon, caller, viewer.snapshot)),
    )


def _with_holdings(viewer: Viewer) -> Iterator[GpuView]:
    running = {job.id: job for job in viewer.snapshot.running}
    for gpu, card in zip(viewer.gpus(), viewer.snapshot.cards, strict=True):
        holdings = (
            Holding(
                job=job.id, user=job.user, used_mib=job.used_mib.get(card.index, 0), reserved_mib=held_mib(job, card)
            )
            for job in (running[job_id] for job_id in gpu.jobs)
        )
        yield gpu.but(holdings=tuple(holdings), host=viewer.host)


def _take_turns(daemon: Daemon, user: str | None) -> Iterator[int]:
    lines = [iter(ids) for owner, ids in daemon.job_table.singles.items() if user in (None, owner)]
    while heads := sorted(chain.from_iterable(islice(line, 1) for line in lines)):
        yield from heads


async def list_waiting(daemon: Daemon, caller: Caller, request: ListWaiting) -> AsyncGenerator[Lines]:
    job_table, jobs = daemon.job_table, daemon.job_table.jobs.copy()  # the job table changes between pages
    users = [user for user in job_table.singles if request.user in (None, user)]
    # The first of a line may be starting, or have room kept for it. The rest all wait for the same thing.
    lines = ((job_table.singles[user], ids[1:]) for user in users for ids in job_table.backlog.lines(user))
    groups = [group for own, ids in lines if len(group := list(filter(own.__contains__, ids))) >= FEWEST_ALIKE]
    unlisted = set(chain.from_iterable(job_table.singles[user] for user in users))
    for line, ids in zip(Viewer(daemon, caller).lines([jobs[ids[-1]] for ids in groups]), groups, strict=True):
        for start in range(0, len(ids), ALIKE_PAGE):
            page = map(jobs.__getitem__, ids[start : start + ALIKE_PAGE])
            if rows := [_DIFFERENCES(job) for job in page if len(job.attempts) == line.attempt]:
                listed, names, times = zip(*rows, strict=True)
                unlisted.difference_update(listed)
                yield Lines(alike=Alike(line=line, ids=listed, names=names, submitted_at=times))
            await asyncio.sleep(0)
    others = sorted(unlisted)
    for start in range(0, len(others), PAGE):
        rest = [job for job in map(job_table.jobs.get, others[start : start + PAGE]) if job and job.state.waiting]
        yield Lines(jobs=tuple(Viewer(daemon, caller).lines(rest)))
        await asyncio.sleep(0)


async def read_samples(daemon: Daemon, caller: Caller, request: ReadSamples) -> AsyncGenerator[Samples]:
    subject = await find(daemon, named_or_latest(daemon, caller, request.id))
    if isinstance(subject, Sweep):
        ids = subject.member_ids
        raise Refused(f"{subject.id} is a sweep: give the id of one of its jobs, {ids[0]} to {ids[-1]}.")
    job = Viewer(daemon, _audience(caller, request)).lines([subject])[0]
    rows = await asyncio.to_thread(daemon.samples.read, subject.id)
    if request.rows:
        rows = await asyncio.to_thread(thin, rows, request.rows)
    for start in range(0, len(rows) or 1, SAMPLES_PAGE):
        yield Samples.model_construct(job=job, rows=tuple(rows[start : start + SAMPLES_PAGE]))
        await asyncio.sleep(0)


async def check(daemon: Daemon, caller: Caller, request: Check) -> Fit:
    await daemon.monitor.fresh(JUST_READ_S)
    account, problem = caller.account, daemon.monitor.attribution.reading.problem
    snapshot = daemon.scheduler.snapshot()
    return fit(request.resources, account.name, group_names(account), snapshot, time.time(), problem)


async def read_report(daemon: Daemon, caller: Caller, request: ReadReport) -> Report:
    await daemon.journal.synced(1)  # a new daemon's first copy of the totals may be on its way
    earlier = await daemon.journal.read(lambda store: store.history.totals_at(time.time() - request.last_s))
    later = daemon.accounting.totals(daemon.attempts.all, time.time())
    return Report.between(earlier or later, later, request.user)


async def read_totals(daemon: Daemon, caller: Caller, request: ReadTotals) -> Totals:
    return daemon.accounting.totals(daemon.attempts.all, time.time())


async def read_intervals(daemon: Daemon, caller: Caller, request: ReadIntervals) -> AsyncGenerator[AllocationIntervals]:
    now = time.time()
    intervals = daemon.accounting.intervals(daemon.attempts.all, now - request.last_s, now)
    for start in range(0, len(intervals), INTERVALS_PAGE):
        yield AllocationIntervals.model_construct(intervals=tuple(intervals[start : start + INTERVALS_PAGE]))
        await asyncio.sleep(0)


async def read_gpu_samples(daemon: Daemon, caller: Caller, request: ReadGpuSamples) -> GpuSamples:
    return GpuSamples.model_construct(
        gpu_samples=tuple(gpu_sample for gpu_sample in daemon.accounting.gpu_samples if gpu_sample.at > request.after)
    )


async def list_members(daemon: Daemon, caller: Caller, request: ListMembers) -> AsyncGenerator[Members]:
    sweep_id = request.id
    sweep = await find(daemon, sweep_id)
    # After the sweep is in hand, so that each record that it counts has been stored.
    if daemon.journal.problem or not await daemon.journal.synced():
        raise Unavailable("A sweep's jobs cannot be listed while Redis does not answer: try again soon.")
    found = await daemon.journal.read(lambda store: store.sweep_around(sweep_id))
    if not (found and isinstance(sweep, Sweep)):
        raise Refused(f"The history has no sweep {sweep_id}: `gpuq status` lists the sweeps.")
    grid = found[1] if caller.may_see(sweep.template) else None
    ids = await _failed_first(daemon, sweep, request.first) if request.first else sweep.member_ids
    for start in range(0, len(ids), MEMBERS_PAGE):
        page = ids[start : start + MEMBERS_PAGE]
        recorded = list(filter(sweep.has_record, page))
        stored = {job.id: job for job in await daemon.journal.read(partial(Store.jobs, ids=recorded))}
        yield Members(
            jobs=tuple(
                _member(daemon, job_id, stored.get(job_id, sweep.template), _values(sweep, grid, job_id))
                for job_id in page
                if job_id in stored or not sweep.has_record(job_id)  # the rest have left the history
            )
        )
        await asyncio.sleep(0)


async def _failed_first(daemon: Daemon, sweep: Sweep, limit: int) -> Sequence[int]:
    ids, failed = sweep.member_ids, list[int]()
    for start in range(0, len(ids), MEMBERS_PAGE):
        if len(failed) >= min(limit, sweep.ended.get(State.FAILED, 0)):
            break
        failed += await daemon.journal.read(partial(Store.failed, ids=ids[start : start + MEMBERS_PAGE]))
    return list(dict.fromkeys([*failed, *ids[:limit]]))[:limit]


def _values(sweep: Sweep, grid: Grid | None, job_id: int) -> str:
    if not grid:
        return ""
    position = job_id - sweep.id - 1
    if grid.commands:
        return shlex.join(grid.argv_at(position, ()))
    return " ".join(f"{name}={value}" for name, value in reversed(grid.values_at(position).items()))


def _member(daemon: Daemon, job_id: int, job: Job, values: str) -> Member:
    fields: dict[str, Any] = {"state": job.state if job.ended_at else state_of(job)}
    if job.ended_at and job.result:
        fields |= {"reason": job.result.reason, "exit_code": job.result.exit_code}
    if job.attempts and not job.state.waiting:
        usage = run.control.usage if (run := daemon.attempts.by_job.get(job_id)) else job.attempt.usage
        fields |= {"peak_mem_mib": usage.peak_mem_mib, "run_s": job.attempt.seconds(time.time())}
    return Member(id=job_id, values=values, **fields)
