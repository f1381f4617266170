"""Lists a sweep's jobs."""

import asyncio
import shlex
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.job_table import state_of
from gpuq.daemon.requests.lookup import find
from gpuq.errors import Refused, Unavailable
from gpuq.models.job import Job
from gpuq.models.request import Grid
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.models.views import Member, Members
from gpuq.protocol import ListMembers
from gpuq.store.records import Store

PAGE = 500


async def list_members(daemon: Daemon, caller: Caller, request: ListMembers) -> AsyncGenerator[Members, None]:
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
    for start in range(0, len(ids), PAGE):
        page = ids[start : start + PAGE]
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
    for start in range(0, len(ids), PAGE):
        if len(failed) >= min(limit, sweep.ended.get(State.FAILED, 0)):
            break
        failed += await daemon.journal.read(partial(Store.failed, ids=ids[start : start + PAGE]))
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
