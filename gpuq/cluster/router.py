"""Sends each request to the host that has its job."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, get_args

from gpuq import protocol
from gpuq.cluster.eligibility import NO_ANSWER, find_account, for_owner, visitor
from gpuq.cluster.membership import Link
from gpuq.cluster.messages import Question
from gpuq.cluster.overview import Overview
from gpuq.cluster.quotas import Quotas
from gpuq.cluster.relay import Relay
from gpuq.cluster.search import search_all_hosts
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.cluster.store import TIMEOUT_S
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
RECALL_TIMEOUT_S = 5
RECALL_POLL_S = 0.02

Change = protocol.Cancel | protocol.Hold | protocol.Release | protocol.Pause | protocol.Requeue | protocol.Edit

# Requests about one job or sweep, with the type of their answer.
_ABOUT_ONE: dict[type[Record], type[Record]] = {
    protocol.Show: Shown,
    protocol.ListMembers: Members,
    protocol.ReadSamples: Samples,
    protocol.Rerun: protocol.Submitted,
}
_ABOUT_THIS_HOST: tuple[type[Record], ...] = (protocol.Look, protocol.ListWaiting, protocol.ReadReport, protocol.Search)
_RELAYED = {kind.__name__: kind for kind in (*_ABOUT_ONE, *_ABOUT_THIS_HOST, *get_args(Change))}


@dataclass
class _Outcome:
    """Collects each host's answer, so that one that fails does not keep the request from the others."""

    done: list[str] = field(default_factory=list)
    failures: list[Refused | Unavailable] = field(default_factory=list)

    async def note(self, step: Awaitable[str | None]) -> None:
        try:
            self.done += filter(None, [await step])
        except (Refused, Unavailable) as error:
            self.failures.append(error)

    def message(self) -> protocol.Message:
        done = [text for text in self.done if text != protocol.NOTHING_TO_CANCEL]
        if not self.failures:
            return protocol.Message(text=" ".join(done) or protocol.NOTHING_TO_CANCEL)
        # A refusal promises that nothing was changed.
        kind = Unavailable if done else type(self.failures[0])
        raise kind(" ".join([*done, *dict.fromkeys(map(str, self.failures))]))


@dataclass
class Router:
    here: ThisHost
    configuration: Configuration
    state: DaemonState
    job_table: JobTable
    link: Link
    relay: Relay
    stubs: Stubs
    queue: SharedQueue
    quotas: Quotas
    overview: Overview

    def answer(self, caller: Caller, request: Record) -> Parts:
        if isinstance(request, protocol.Edit | protocol.Rerun) and request.amendment.host == HERE:
            request = request.but(amendment=request.amendment.but(host=self.link.name))  # another host may act on it
        if type(request) in _ABOUT_ONE:
            return self._about_one(caller, request)
        if isinstance(request, Change):
            return self._change(caller, request)
        if isinstance(request, protocol.Submit):
            return self._submit(caller, request)
        if isinstance(request, protocol.Wait):
            return self._wait(caller, request)
        if isinstance(request, protocol.Look):
            return self.overview.status(caller, request)
        if isinstance(request, protocol.ListWaiting):
            return self.overview.list_waiting(caller, request)
        if isinstance(request, protocol.ReadReport):
            return self.overview.report(caller, request)
        if isinstance(request, protocol.Search):
            return search_all_hosts(self.here, self.link, self.relay, caller, request)
        return self.here.answer(caller, request)

    async def _submit(self, caller: Caller, request: protocol.Submit) -> Parts:
        """A start may wait a moment for a claim of cards, and the answer must say whether the job has started."""
        reply = await self.here.ask(caller, request, protocol.Submitted)
        if reply.id and reply.state is State.QUEUED and not self.quotas.settled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.quotas.settled.wait(), TIMEOUT_S)
            shown = await self.here.ask(caller, protocol.Show(id=reply.id, brief=True), Shown)
            gpus = shown.job.gpus if shown.job and shown.job.started_at else None
            reply = reply.but(state=shown.subject.state, message=shown.subject.message, gpus=gpus)
        yield reply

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

    async def _change(self, caller: Caller, request: Change, relayed: bool = False) -> Parts:
        """Only the host that has a job can change it, so one in the shared queue is first recalled to this host."""
        ids = [request.id] if isinstance(request, protocol.Edit) else list(request.ids)
        named = set(ids)
        clearing = request if isinstance(request, protocol.Cancel) else protocol.Cancel()
        cleared_user = clearing.all_of or (caller.account.name if clearing.all_mine else None)
        for sweep_id in named & self.job_table.sweeps.keys():
            caller.must_own(self.job_table.sweeps[sweep_id].template)

        def concerns(job: Job) -> bool:
            asker = for_owner(caller, job.account.name)
            return asker.clears(clearing, job) or (bool(named & {job.id, job.sweep}) and asker.may_see(job))

        # Implied jobs are those that the request covers by their sweep or owner, without naming them.
        outcome, implied = _Outcome(), dict[int, str]()

        async def recall_implied() -> None:
            covered = [job.id for job in self._forwarded(bool(cleared_user)) if concerns(job) and job.id not in named]
            implied.update(await self._recall(caller, covered))

        async def stop_implied(host: str, there: Sequence[int]) -> None:
            """Drops the host's answer, since the message about the jobs' sweep or owner covers them."""
            by_ids = request if isinstance(request, protocol.Requeue) else clearing.but(all_mine=False, all_of=None)
            await self._send(host, caller, by_ids, there)

        with self.queue.keeping_here(concerns):
            groups = _by_host(await self._recall(caller, ids))
            await outcome.note(recall_implied())
            if relayed:  # it is never relayed again, so that no request can loop
                if moved := [there[0] for host, there in groups.items() if host != self.link.name]:
                    raise Unavailable(f"Job {moved[0]} has moved to another host: try again.")
                groups = {self.link.name: ids}
            elif cleared_user:
                groups = {host: [] for host in self._hosts_to_clear(cleared_user)} | groups
            if self.link.name in groups:
                outcome.done.append(await self._send(self.link.name, caller, request, groups.pop(self.link.name)))
            await asyncio.gather(*(outcome.note(self._send(host, caller, request, groups[host])) for host in groups))
            if isinstance(request, protocol.Cancel | protocol.Requeue):
                rest = _by_host(implied).items()
                await asyncio.gather(*(outcome.note(stop_implied(host, there)) for host, there in rest))
        yield outcome.message()

    def _forwarded(self, with_others: bool) -> list[Job]:
        """The jobs that this host has posted, and `with_others` all in the shared queue."""
        posted = [stub.record for stub in self.job_table.stubs.values() if stub.route.number]
        return posted + [forwarded.job for forwarded in self.queue.forwarded_jobs.values() if with_others]

    def _hosts_to_clear(self, user: str) -> list[str]:
        """A host that is cut off takes no submits, so it is skipped if its last heartbeat shows no job of the user."""
        heartbeats = self.link.roster.heartbeats
        others = [
            host for host in heartbeats if not self.link.roster.silence(host) or heartbeats[host].counts.get(user)
        ]
        return [self.link.name, *others]

    async def _send(self, host: str, caller: Caller, request: Change, ids: Sequence[int]) -> str:
        own = request if isinstance(request, protocol.Edit) else request.but(ids=tuple(ids))
        if host != self.link.name:
            return (await self.relay.ask(host, caller, own, protocol.Message))[0].text
        return (await self.here.ask(caller, own, protocol.Message)).text

    async def _recall(self, caller: Caller, ids: Sequence[int]) -> dict[int, str]:
        """Takes these jobs back from the shared queue, and returns each one's host once none is in transit."""
        deadline = time.monotonic() + RECALL_TIMEOUT_S
        while True:
            places = await self.stubs.places_of(ids)
            if not (moving := [any_id for any_id, place in places.items() if self._in_transit(any_id, place)]):
                return places
            if time.monotonic() > deadline:
                raise Unavailable(f"Job {moving[0]} cannot be fetched from the shared queue: try again later.")
            with self.link.needed_for(moving[0]):
                forwarded_jobs = await self.link.store.forwarded_jobs([i for i in moving if places[i] == ANY_HOST])
                for forwarded in forwarded_jobs:
                    # The uid is enough for a job submitted here, whose owner may have got another name since.
                    from_here = self.queue.submitter(self.job_table.record(forwarded.job.id))
                    (caller if from_here else for_owner(caller, forwarded.job.account.name)).must_own(forwarded.job)
                recalled = [await self.queue.recall(forwarded) for forwarded in forwarded_jobs]
            if any(recalled):
                deadline = time.monotonic() + RECALL_TIMEOUT_S
            else:
                await asyncio.sleep(RECALL_POLL_S)

    def _in_transit(self, any_id: int, place: str) -> bool:
        return place in (ANY_HOST, UNPOSTED) or (place == self.link.name and any_id in self.job_table.stubs)


def _by_host(places: dict[int, str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for any_id, host in places.items():
        groups[host].append(any_id)
    return groups


def _unknown(any_id: int, why: str) -> Shown:
    """A placeholder that keeps a client waiting while the job's host cannot be reached."""
    blank = {"user": "", "name": "", "state": State.QUEUED, "resources": Resources(), "submitted_at": 0}
    return Shown(job=JobView.model_validate({"id": any_id, "message": why, **blank}))
