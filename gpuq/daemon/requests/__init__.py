"""One handler for each request of the protocol. It returns the reply, or yields its parts."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

from gpuq import protocol
from gpuq.daemon.accounting import Accounting
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster, LocalQueue, Parts
from gpuq.daemon.lookup import Lookup
from gpuq.daemon.requests.admit import Admission
from gpuq.daemon.requests.attach import Attachments
from gpuq.daemon.requests.change import JobChanges
from gpuq.daemon.requests.operate import Operations
from gpuq.daemon.requests.queries import HistoryQueries, JobQueries, Watchers
from gpuq.daemon.requests.status import StatusQueries
from gpuq.daemon.requests.submit import Submissions
from gpuq.daemon.scheduler import Scheduler
from gpuq.daemon.views import ViewerFor
from gpuq.models.base import Record
from gpuq.store.samples import SampleFiles

type Handlers = Mapping[type[Record], Callable[[Caller, Any], Awaitable[Record] | Parts]]


def make_handlers(
    local: LocalQueue,
    scheduler: Scheduler,
    cluster: Cluster,
    viewer_for: ViewerFor,
    accounting: Accounting,
    samples: SampleFiles,
    watchers: Watchers,
    stop_asked: asyncio.Event,
) -> Handlers:
    journal, state, job_table, attempts = local.journal, local.state, local.job_table, local.attempts
    lookup = Lookup(journal, state, job_table)
    admission = Admission(local.home, local.configuration, job_table, local.monitor, scheduler, cluster)
    changes = JobChanges(job_table, lookup, attempts, admission)
    submissions = Submissions(journal, state, job_table, lookup, scheduler, cluster, admission, changes, viewer_for)
    status = StatusQueries(local.configuration, state, job_table, attempts, local.monitor, cluster, viewer_for)
    jobs = JobQueries(journal, state, lookup, attempts, samples, viewer_for, watchers)
    history = HistoryQueries(journal, attempts, accounting)
    attachments = Attachments(job_table, lookup, attempts, scheduler, viewer_for)
    operations = Operations(state, job_table, attempts, local.monitor, cluster, stop_asked)
    return {
        protocol.Check: admission.check,
        protocol.Submit: submissions.submit,
        protocol.Rerun: submissions.rerun,
        protocol.Cancel: changes.cancel,
        protocol.Hold: changes.hold,
        protocol.Release: changes.release,
        protocol.Edit: changes.edit,
        protocol.Look: status.status,
        protocol.ListWaiting: status.list_waiting,
        protocol.Show: jobs.show,
        protocol.Wait: jobs.wait,
        protocol.ListMembers: jobs.list_members,
        protocol.ReadSamples: jobs.read_samples,
        protocol.ReadReport: history.read_report,
        protocol.ReadTotals: history.read_totals,
        protocol.ReadIntervals: history.read_intervals,
        protocol.ReadGpuSamples: history.read_gpu_samples,
        protocol.Attach: attachments.attach,
        protocol.Detach: attachments.detach,
        protocol.Drain: operations.drain,
        protocol.Resume: operations.resume,
        protocol.Retire: operations.retire,
        protocol.Shutdown: operations.shut_down,
    }


async def dispatch(handlers: Handlers, caller: Caller, request: Record) -> Parts:
    answer = handlers[type(request)](caller, request)
    if isinstance(answer, AsyncGenerator):
        async with aclosing(answer):
            async for part in answer:
                yield part
    else:
        yield await answer
