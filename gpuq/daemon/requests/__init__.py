"""One handler for each request of the protocol. It returns the reply, or yields its parts."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from gpuq import protocol
from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests import attach, change, operate, queries, submit
from gpuq.models.base import Record

Handler = Callable[[Daemon, Caller, Any], Awaitable[Record] | AsyncGenerator[Record]]

_BY_REQUEST: dict[type[Record], Handler] = {
    protocol.Submit: submit.submit,
    protocol.Rerun: submit.rerun,
    protocol.Cancel: change.cancel,
    protocol.Hold: change.hold,
    protocol.Release: change.release,
    protocol.Edit: change.edit,
    protocol.Show: queries.show,
    protocol.Wait: queries.wait,
    protocol.Look: queries.status,
    protocol.ListWaiting: queries.list_waiting,
    protocol.ListMembers: queries.list_members,
    protocol.ReadSamples: queries.read_samples,
    protocol.ReadReport: queries.read_report,
    protocol.ReadTotals: queries.read_totals,
    protocol.ReadIntervals: queries.read_intervals,
    protocol.ReadGpuSamples: queries.read_gpu_samples,
    protocol.Attach: attach.attach,
    protocol.Detach: attach.detach,
    protocol.Check: queries.check,
    protocol.Drain: operate.drain,
    protocol.Resume: operate.resume,
    protocol.Retire: operate.retire,
    protocol.Shutdown: operate.shut_down,
}
HANDLERS = {request.__name__: (request, handler) for request, handler in _BY_REQUEST.items()}


async def answer_here(daemon: Daemon, caller: Caller, request: Record) -> AsyncGenerator[Record]:
    answer = _BY_REQUEST[type(request)](daemon, caller, request)
    if isinstance(answer, AsyncGenerator):
        async with aclosing(answer):
            async for part in answer:
                yield part
    else:
        yield await answer
