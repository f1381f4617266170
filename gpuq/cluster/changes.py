"""Cancels, holds and edits of jobs that may be on any host, or in the shared queue.

Only the host that has a job can change it, so one in the shared queue is first recalled to this host.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field

from gpuq import protocol
from gpuq.cluster.eligibility import for_owner
from gpuq.cluster.membership import Link, Roster
from gpuq.cluster.relay import Relay
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.cluster.stubs import Stubs
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import ThisHost
from gpuq.daemon.job_table import JobTable
from gpuq.errors import Refused, Unavailable
from gpuq.models.job import ANY_HOST, UNPOSTED, Job

RECALL_TIMEOUT_S = 5
RECALL_POLL_S = 0.02

Change = protocol.Cancel | protocol.Hold | protocol.Release | protocol.Edit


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
class ChangeRouter:
    here: ThisHost
    job_table: JobTable
    link: Link
    roster: Roster
    relay: Relay
    queue: SharedQueue
    stubs: Stubs

    async def change(self, caller: Caller, request: Change, relayed: bool) -> protocol.Message:
        ids = [request.id] if isinstance(request, protocol.Edit) else list(request.ids)
        named, cancelling = set(ids), isinstance(request, protocol.Cancel)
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
            if cancelling:
                rest = _by_host(implied).items()
                await asyncio.gather(*(outcome.note(self._cancel(host, caller, there)) for host, there in rest))
        return outcome.message()

    def _forwarded(self, with_others: bool) -> list[Job]:
        """The jobs that this host has posted, and `with_others` all in the shared queue."""
        posted = [stub.record for stub in self.job_table.stubs.values() if stub.route.number]
        return posted + [forwarded.job for forwarded in self.queue.forwarded_jobs.values() if with_others]

    def _hosts_to_clear(self, user: str) -> list[str]:
        """A host that is cut off takes no submits, so it is skipped if its last heartbeat shows no job of the user."""
        heartbeats = self.roster.heartbeats
        others = [host for host in heartbeats if not self.roster.silence(host) or heartbeats[host].counts.get(user)]
        return [self.link.name, *others]

    async def _cancel(self, host: str, caller: Caller, ids: Sequence[int]) -> None:
        """Drops the host's answer, since the message about the jobs' sweep or owner covers them."""
        await self._send(host, caller, protocol.Cancel(), ids)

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
