"""Sends each request to the host that has its job."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from gpuq import protocol
from gpuq.cluster.changes import Change, Changes
from gpuq.cluster.exchange import Exchange
from gpuq.cluster.identity import NO_ANSWER, find_account, toward, visitor
from gpuq.cluster.overview import Overview, Parts
from gpuq.cluster.places import needing_redis, places_of
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests import HANDLERS, answer_here, queries
from gpuq.daemon.requests.admit import HERE
from gpuq.daemon.requests.lookup import named_or_latest
from gpuq.daemon.views import Viewer
from gpuq.errors import Refused, Unavailable
from gpuq.models.base import Record
from gpuq.models.cluster import Question, if_readable
from gpuq.models.job import ANY_HOST, UNPOSTED, Job
from gpuq.models.request import Resources
from gpuq.models.states import State
from gpuq.models.views import JobView, Members, Samples, Shown

WAIT_POLL_S = 0.25

_ABOUT_ONE: dict[type[Record], type[Record]] = {
    protocol.Show: Shown,
    protocol.ListMembers: Members,
    protocol.ReadSamples: Samples,
    protocol.Rerun: protocol.Submitted,
}
_ABOUT_THIS_HOST = (protocol.Look, protocol.ListWaiting, protocol.ReadReport)


class Router:
    def __init__(self, daemon: Daemon, exchange: Exchange) -> None:
        self._daemon, self._job_table, self._exchange = daemon, daemon.job_table, exchange
        self._name, self._relay = exchange.name, exchange.relay
        self._changes, self._overview = Changes(daemon, exchange), Overview(daemon, exchange)

    async def run(self) -> None:
        await asyncio.gather(self._exchange.run(), self._relay.listen(self._answer_host))

    def answer(self, caller: Caller, request: Record) -> Parts:
        if isinstance(request, protocol.Edit | protocol.Rerun) and request.amendment.host == HERE:
            request = request.but(amendment=request.amendment.but(host=self._name))  # another host may act on it
        if type(request) in _ABOUT_ONE:
            return self._about_one(caller, request)
        if isinstance(request, Change):
            return self._change(caller, request)
        if isinstance(request, protocol.Wait):
            return self._wait(caller, request)
        if isinstance(request, protocol.Look):
            return self._overview.status(caller, request)
        if isinstance(request, protocol.ListWaiting):
            return self._overview.list_waiting(caller, request)
        if isinstance(request, protocol.ReadReport):
            return self._overview.report(caller, request)
        return answer_here(self._daemon, caller, request)

    async def _change(self, caller: Caller, request: Change, relayed: bool = False) -> Parts:
        yield await self._changes.change(caller, request, relayed)

    async def _answer_host(self, question: Question) -> Parts:
        """Nothing that another host asks is passed on as it is, so no request can go round in a circle."""
        kind = HANDLERS.get(question.label, (Record,))[0]
        taken = kind in _ABOUT_ONE or issubclass(kind, (*_ABOUT_THIS_HOST, *Change.__args__))
        if not taken or not (request := if_readable(kind, question.body)):
            raise Refused(f"{self._name} takes no such request from another host: send it there.")
        caller = await self._caller(question, request)
        if isinstance(request, Change):
            parts = self._change(caller, request, relayed=True)
        elif kind in _ABOUT_ONE:
            parts = self._about_one(caller, request, relayed=True)
        else:
            parts = answer_here(self._daemon, caller, request)
        async for part in parts:
            yield part

    async def _caller(self, question: Question, request: Record) -> Caller:
        account = await find_account(question.account, self._daemon.settings.hosts.first_uid)
        if not isinstance(account, str):
            return Caller(account, 0, None, question.is_admin)
        if account == NO_ANSWER:  # so there is no telling whose the uid is here
            if isinstance(request, Change | protocol.Rerun):
                raise Unavailable(f"{NO_ANSWER}, so nothing was changed: try again later.")
            return toward(Caller(question.account, 0, None, question.is_admin), None)
        if isinstance(request, protocol.Rerun):
            raise Refused(f"Job {request.id} is on {self._name}, and {account}: run it again from there.")
        return visitor(question.account, question.is_admin)

    async def _about_one(self, caller: Caller, request: Any, relayed: bool = False) -> Parts:
        job_id = named_or_latest(self._daemon, caller, request.id)
        request = request.but(id=job_id)
        place, queued = await self._find(job_id)
        if queued:
            yield self._about_queued(caller, request, queued)
        elif place in (self._name, UNPOSTED):
            async for part in answer_here(self._daemon, caller, request):
                yield part
        elif relayed or place == ANY_HOST:
            raise Unavailable(f"Job {job_id} is between hosts, or of another version of gpuq: try again.")
        else:
            for part in await self._relay.ask(place, caller, request, _ABOUT_ONE[type(request)]):
                if isinstance(part, protocol.Submitted) and part.id:
                    self._daemon.state.latest[caller.account.uid] = part.id
                yield part.but(job=part.job.but(elsewhere=True)) if isinstance(part, Shown) and part.job else part

    async def _find(self, job_id: int) -> tuple[str, Job | None]:
        """Its place, and the job itself if that is the shared queue."""
        for _ in range(2):  # a host can take it between the two questions
            if (place := (await places_of(self._daemon, self._exchange, [job_id]))[job_id]) != ANY_HOST:
                break
            with needing_redis(self._exchange, [job_id]):
                if forwarded_jobs := await self._exchange.store.forwarded_jobs([job_id]):
                    return place, forwarded_jobs[0].job
        return place, None

    def _about_queued(self, caller: Caller, request: Record, job: Job) -> Record:
        if isinstance(request, protocol.Show):
            viewer = Viewer(self._daemon, ANYONE if request.public else toward(caller, job.account.name))
            view = viewer.shown(job, not request.brief).job
            assert view
            return Shown(job=view.but(holders=tuple(f"{self._name}, {line}" for line in view.holders)))
        if isinstance(request, protocol.ReadSamples):
            return Samples(job=Viewer(self._daemon, ANYONE).lines([job])[0], rows=())
        raise Refused(f"Job {job.id} has not ended: change it with `gpuq edit {job.id}`, or cancel it first.")

    async def _wait(self, caller: Caller, request: protocol.Wait) -> Parts:
        any_id = named_or_latest(self._daemon, caller, request.id)
        while True:
            here = self._stays_here(any_id)
            parts = queries.wait(self._daemon, caller, protocol.Wait(id=any_id)) if here else self._poll(caller, any_id)
            async with aclosing(parts):
                async for shown in parts:
                    yield shown
                    if shown.subject.ended_at:
                        return
                    # An edit can send it to another host, and only that one will know its exit code.
                    if self._job_table.is_open(any_id) and here != self._stays_here(any_id):
                        break

    async def _poll(self, caller: Caller, any_id: int) -> AsyncGenerator[Shown]:
        """While it is elsewhere: the job can move, and its host can be cut off for a time."""
        last, told_at = None, 0.0
        while True:
            try:
                (shown,) = [part async for part in self._about_one(caller, protocol.Show(id=any_id, brief=True))]
            except Unavailable as error:
                shown = last or _unknown(any_id, str(error))
            assert isinstance(shown, Shown)
            if shown != last or time.monotonic() - told_at > queries.HEARTBEAT_S:
                last, told_at = shown, time.monotonic()
                yield shown
            await asyncio.sleep(WAIT_POLL_S)

    def _stays_here(self, any_id: int) -> bool:
        job = self._job_table.jobs.get(any_id)
        return any_id in self._job_table.sweeps or bool(job and not job.away and not job.roams)


def _unknown(any_id: int, why: str) -> Shown:
    """Keeps a client waiting for a job that nobody can be asked about."""
    blank = {"user": "", "name": "", "state": State.QUEUED, "resources": Resources(), "submitted_at": 0}
    return Shown(job=JobView.model_validate({"id": any_id, "message": why, **blank}))
