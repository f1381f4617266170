"""Sends each request to the host that has its job."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, get_args

from gpuq import protocol
from gpuq.cluster.changes import Change, ChangeRouter
from gpuq.cluster.eligibility import NO_ANSWER, find_account, for_owner, visitor
from gpuq.cluster.membership import Link
from gpuq.cluster.messages import Question
from gpuq.cluster.overview import Overview
from gpuq.cluster.relay import Relay
from gpuq.cluster.stubs import Stubs
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.cluster import HERE, Parts, ThisHost
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.requests.queries import HEARTBEAT_S
from gpuq.daemon.server import decode_request
from gpuq.daemon.state import DaemonState
from gpuq.errors import Refused, Unavailable
from gpuq.models.base import Record
from gpuq.models.job import ANY_HOST, UNPOSTED, Job
from gpuq.models.request import Resources
from gpuq.models.states import State
from gpuq.models.views import JobView, Members, Samples, Shown

WAIT_POLL_S = 0.25

# Requests about one job or sweep, with the type of their answer.
_ABOUT_ONE: dict[type[Record], type[Record]] = {
    protocol.Show: Shown,
    protocol.ListMembers: Members,
    protocol.ReadSamples: Samples,
    protocol.Rerun: protocol.Submitted,
}
_ABOUT_THIS_HOST: tuple[type[Record], ...] = (protocol.Look, protocol.ListWaiting, protocol.ReadReport)
_RELAYED = {kind.__name__: kind for kind in (*_ABOUT_ONE, *_ABOUT_THIS_HOST, *get_args(Change))}


@dataclass
class Router:
    here: ThisHost
    configuration: Configuration
    state: DaemonState
    job_table: JobTable
    link: Link
    relay: Relay
    stubs: Stubs
    changes: ChangeRouter
    overview: Overview

    def answer(self, caller: Caller, request: Record) -> Parts:
        if isinstance(request, protocol.Edit | protocol.Rerun) and request.amendment.host == HERE:
            request = request.but(amendment=request.amendment.but(host=self.link.name))  # another host may act on it
        if type(request) in _ABOUT_ONE:
            return self._about_one(caller, request)
        if isinstance(request, Change):
            return self._change(caller, request)
        if isinstance(request, protocol.Wait):
            return self._wait(caller, request)
        if isinstance(request, protocol.Look):
            return self.overview.status(caller, request)
        if isinstance(request, protocol.ListWaiting):
            return self.overview.list_waiting(caller, request)
        if isinstance(request, protocol.ReadReport):
            return self.overview.report(caller, request)
        return self.here.answer(caller, request)

    async def _change(self, caller: Caller, request: Change, relayed: bool = False) -> Parts:
        yield await self.changes.change(caller, request, relayed)

    async def answer_relayed(self, question: Question) -> Parts:
        """Answers a request that another host has relayed. It is never relayed again, so that it cannot loop."""
        if not (kind := _RELAYED.get(question.label)):
            raise Refused(f"{self.link.name} takes no such request from another host: send it there.")
        try:
            request = decode_request(kind, question.body)
        except Refused as error:
            raise Refused(f"On {self.link.name}: {error}") from None
        caller = await self._caller(question, request)
        if isinstance(request, Change):
            parts = self._change(caller, request, relayed=True)
        elif kind in _ABOUT_ONE:
            parts = self._about_one(caller, request, relayed=True)
        else:
            parts = self.here.answer(caller, request)
        async for part in parts:
            yield part

    async def _caller(self, question: Question, request: Record) -> Caller:
        account = await find_account(question.account, self.configuration.settings.hosts.first_uid)
        if not isinstance(account, str):
            return Caller(account, 0, None, question.is_admin)
        if account == NO_ANSWER:  # it is not known who has this uid here
            if isinstance(request, Change | protocol.Rerun):
                raise Unavailable(f"{NO_ANSWER}, so nothing was changed: try again later.")
            return for_owner(Caller(question.account, 0, None, question.is_admin), None)
        if isinstance(request, protocol.Rerun):
            raise Refused(f"Job {request.id} is on {self.link.name}, and {account}: run it again from there.")
        return visitor(question.account, question.is_admin)

    async def _about_one(self, caller: Caller, request: Any, relayed: bool = False) -> Parts:
        job_id = self.state.named_or_latest(caller.account.uid, request.id)
        request = request.but(id=job_id)
        place, queued = await self._find(job_id)
        if queued:
            yield self._about_queued(caller, request, queued)
        elif place in (self.link.name, UNPOSTED):
            async for part in self.here.answer(caller, request):
                yield part
        elif relayed or place == ANY_HOST:
            raise Unavailable(f"Job {job_id} is between hosts, or of another version of gpuq: try again.")
        else:
            for part in await self.relay.ask(place, caller, request, _ABOUT_ONE[type(request)]):
                if isinstance(part, protocol.Submitted) and part.id:
                    self.state.latest[caller.account.uid] = part.id
                yield part.but(job=part.job.but(elsewhere=True)) if isinstance(part, Shown) and part.job else part

    async def _find(self, job_id: int) -> tuple[str, Job | None]:
        """The job's place, and the job itself if it is in the shared queue."""
        for _ in range(2):  # a host can take it between the two questions
            if (place := (await self.stubs.places_of([job_id]))[job_id]) != ANY_HOST:
                break
            with self.link.needed_for(job_id):
                if forwarded_jobs := await self.link.store.forwarded_jobs([job_id]):
                    return place, forwarded_jobs[0].job
        return place, None

    def _about_queued(self, caller: Caller, request: Record, job: Job) -> Record:
        if isinstance(request, protocol.Show):
            viewer = self.here.viewer(for_owner(caller, job.account.name).for_viewing(request))
            view = viewer.shown(job, not request.brief).job
            assert view
            return Shown(job=view.but(holders=tuple(f"{self.link.name}, {line}" for line in view.holders)))
        if isinstance(request, protocol.ReadSamples):
            return Samples(job=self.here.viewer(ANYONE).lines([job])[0], rows=())
        raise Refused(f"Job {job.id} has not ended: change it with `gpuq edit {job.id}`, or cancel it first.")

    async def _wait(self, caller: Caller, request: protocol.Wait) -> Parts:
        any_id = self.state.named_or_latest(caller.account.uid, request.id)
        while True:
            here = self._stays_here(any_id)
            parts = self.here.answer(caller, protocol.Wait(id=any_id)) if here else self._poll(caller, any_id)
            async with aclosing(parts):
                async for shown in parts:
                    assert isinstance(shown, Shown)
                    yield shown
                    if shown.subject.ended_at:
                        return
                    # An edit can send it to another host, and only that one will know its exit code.
                    if self.job_table.is_open(any_id) and here != self._stays_here(any_id):
                        break

    async def _poll(self, caller: Caller, any_id: int) -> Parts:
        """Follows a job that is elsewhere by polling, since it can move and its host can be cut off for a time."""
        last, told_at = None, 0.0
        while True:
            try:
                (shown,) = [part async for part in self._about_one(caller, protocol.Show(id=any_id, brief=True))]
            except Unavailable as error:
                shown = last or _unknown(any_id, str(error))
            assert isinstance(shown, Shown)
            if shown != last or time.monotonic() - told_at > HEARTBEAT_S:
                last, told_at = shown, time.monotonic()
                yield shown
            await asyncio.sleep(WAIT_POLL_S)

    def _stays_here(self, any_id: int) -> bool:
        job = self.job_table.jobs.get(any_id)
        return any_id in self.job_table.sweeps or bool(job and not job.needs_host)


def _unknown(any_id: int, why: str) -> Shown:
    """A placeholder that keeps a client waiting while the job's host cannot be reached."""
    blank = {"user": "", "name": "", "state": State.QUEUED, "resources": Resources(), "submitted_at": 0}
    return Shown(job=JobView.model_validate({"id": any_id, "message": why, **blank}))
