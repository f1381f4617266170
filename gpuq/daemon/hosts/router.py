"""Sends each request to the host that has its job."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

from gpuq import protocol
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.hosts.changes import Change, Changes
from gpuq.daemon.hosts.eligibility import local_account
from gpuq.daemon.hosts.exchange import Exchange
from gpuq.daemon.hosts.overview import Overview
from gpuq.daemon.hosts.places import places_of
from gpuq.daemon.requests import HANDLERS, answer_here, look
from gpuq.daemon.requests.lookup import named_or_latest
from gpuq.daemon.views import Viewer
from gpuq.errors import Refused, Unavailable
from gpuq.records.base import Record
from gpuq.records.hosts import Question
from gpuq.records.job import ANY_HOST, UNPOSTED
from gpuq.records.request import Resources
from gpuq.records.states import State
from gpuq.records.views import JobView, Samples, Shown

WAIT_POLL_S = 0.25

Parts = AsyncGenerator[Record, None]
_ABOUT_ONE: dict[type[Record], type[Record]] = {
    protocol.Show: Shown,
    protocol.ReadSamples: Samples,
    protocol.Rerun: protocol.Submitted,
}
_ABOUT_THIS_HOST = (protocol.ListWaiting, protocol.ReadReport)


class Router:
    def __init__(self, daemon: Daemon, exchange: Exchange) -> None:
        self._daemon, self._book, self._exchange = daemon, daemon.book, exchange
        self._name, self._relay = exchange.name, exchange.relay
        self._changes, self._overview = Changes(daemon, exchange), Overview(daemon, exchange)

    async def run(self) -> None:
        await asyncio.gather(self._exchange.run(), self._relay.listen(self._answer_host))

    def answer(self, caller: Caller, request: Record) -> Parts:
        if type(request) in _ABOUT_ONE:
            return self._about_one(caller, request)
        if isinstance(request, Change):
            return self._changes.change(caller, request, everywhere=True)
        if isinstance(request, protocol.Wait):
            return self._wait(caller, request)
        if isinstance(request, protocol.Look):
            return self._overview.status(caller, request)
        if isinstance(request, protocol.ListWaiting):
            return self._overview.list_waiting(caller, request)
        if isinstance(request, protocol.ReadReport):
            return self._overview.report(caller, request)
        return answer_here(self._daemon, caller, request)

    async def _answer_host(self, question: Question) -> Parts:
        """Nothing that another host asks is passed on as it is, so no request can go round in a circle."""
        kind = HANDLERS.get(question.label, (Record,))[0]
        if kind not in _ABOUT_ONE and not issubclass(kind, (*_ABOUT_THIS_HOST, *Change.__args__)):
            raise Refused(f"{self._name} takes no such request from another host: send it there.")
        request = kind.decode(question.body)
        account = await asyncio.to_thread(local_account, question.account, self._daemon.settings.hosts.first_uid)
        if isinstance(request, protocol.Rerun) and isinstance(account, str):
            raise Refused(f"Job {request.id} is on {self._name}, and {account}: run it again from there.")
        caller = Caller(question.account if isinstance(account, str) else account, 0, None, question.is_admin)
        if isinstance(request, Change):
            parts = self._changes.change(caller, request, everywhere=False)
        else:
            parts = answer_here(self._daemon, caller, request)
        async for part in parts:
            yield part

    async def _place_of(self, any_id: int) -> str:
        return (await places_of(self._daemon, self._exchange, [any_id]))[any_id]

    async def _about_one(self, caller: Caller, request: Any) -> Parts:
        job_id = named_or_latest(self._daemon, caller, request.id)
        request = request.but(id=job_id)
        place = await self._place_of(job_id)
        if place == ANY_HOST:
            if isinstance(request, protocol.Show) and (parcels := await self._exchange.store.parcels([job_id])):
                yield Viewer(self._daemon, ANYONE if request.public else caller).shown(parcels[0].job)
                return
            place = await self._place_of(job_id)
        if place == ANY_HOST:
            raise Refused(f"Job {request.id} still waits for a host: see `gpuq show {request.id}`.")
        if place in (self._name, UNPOSTED):
            async for part in answer_here(self._daemon, caller, request):
                yield part
            return
        for part in await self._relay.ask(place, caller, request, _ABOUT_ONE[type(request)]):
            yield part.but(job=part.job.but(elsewhere=True)) if isinstance(part, Shown) and part.job else part

    async def _wait(self, caller: Caller, request: protocol.Wait) -> Parts:
        """While it is elsewhere, by asking: the job can move, and its host can be cut off for a time."""
        any_id = named_or_latest(self._daemon, caller, request.id)
        last, told_at = None, 0.0
        while not self._stays_here(any_id):
            try:
                (shown,) = [part async for part in self._about_one(caller, protocol.Show(id=any_id, brief=True))]
            except Unavailable as error:
                shown = last or _unknown(any_id, str(error))
            assert isinstance(shown, Shown)
            if shown != last or time.monotonic() - told_at > look.HEARTBEAT_S:
                last, told_at = shown, time.monotonic()
                yield shown
            if shown.subject.ended_at:
                return
            await asyncio.sleep(WAIT_POLL_S)
        async for part in look.wait(self._daemon, caller, protocol.Wait(id=any_id)):
            yield part

    def _stays_here(self, any_id: int) -> bool:
        job = self._book.jobs.get(any_id)
        return any_id in self._book.sweeps or bool(job and not job.away and not job.roams)


def _unknown(any_id: int, why: str) -> Shown:
    """Keeps a client waiting for a job that nobody can be asked about."""
    blank = {"user": "", "name": "", "state": State.QUEUED, "resources": Resources(), "submitted_at": 0}
    return Shown(job=JobView.model_validate({"id": any_id, "message": why, **blank}))
