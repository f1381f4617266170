"""Cancels, holds and edits of jobs that may be on any host, or in the shared queue.

Only the host that has a job can change it, so one in the shared queue is first recalled to this host.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field

from gpuq import protocol
from gpuq.cluster.exchange import Exchange
from gpuq.cluster.identity import toward
from gpuq.cluster.places import needing_redis, places_of
from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests import answer_here
from gpuq.errors import Refused, Unavailable
from gpuq.models.job import ANY_HOST, UNPOSTED, Job

RECALL_PATIENCE_S = 5
RECALL_POLL_S = 0.02

Change = protocol.Cancel | protocol.Hold | protocol.Release | protocol.Edit


@dataclass
class _Outcome:
    """A host that cannot be told keeps no other from being told."""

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


class Changes:
    def __init__(self, daemon: Daemon, exchange: Exchange) -> None:
        self._daemon, self._job_table, self._exchange = daemon, daemon.job_table, exchange
        self._name, self._roster, self._queue = exchange.name, exchange.roster, exchange.queue

    async def change(self, caller: Caller, request: Change, relayed: bool) -> protocol.Message:
        ids = [request.id] if isinstance(request, protocol.Edit) else list(request.ids)
        named, cancelling = set(ids), isinstance(request, protocol.Cancel)
        clearing = request if isinstance(request, protocol.Cancel) else protocol.Cancel()
        cleared_user = clearing.all_of or (caller.account.name if clearing.all_mine else None)
        for sweep_id in named & self._job_table.sweeps.keys():
            caller.must_own(self._job_table.sweeps[sweep_id].template)

        def concerns(job: Job) -> bool:
            asker = toward(caller, job.account.name)
            return asker.clears(clearing, job) or (bool(named & {job.id, job.sweep}) and asker.may_see(job))

        outcome, implied = _Outcome(), dict[int, str]()

        async def recall_implied() -> None:
            roaming = [job.id for job in self._roaming(bool(cleared_user)) if concerns(job) and job.id not in named]
            implied.update(await self._recall(caller, roaming))

        with self._exchange.outbox.holding_back(concerns):
            groups = _by_host(await self._recall(caller, ids))
            await outcome.note(recall_implied())
            if relayed:  # it is not passed on, so that no request can go round in a circle
                if moved := [there[0] for host, there in groups.items() if host != self._name]:
                    raise Unavailable(f"Job {moved[0]} has moved to another host: try again.")
                groups = {self._name: ids}
            elif cleared_user:
                groups = {host: [] for host in self._hosts_to_clear(cleared_user)} | groups
            if self._name in groups:
                outcome.done.append(await self._tell(self._name, caller, request, groups.pop(self._name)))
            await asyncio.gather(*(outcome.note(self._tell(host, caller, request, groups[host])) for host in groups))
            if cancelling:
                rest = _by_host(implied).items()
                await asyncio.gather(*(outcome.note(self._cancel(host, caller, there)) for host, there in rest))
        return outcome.message()

    def _roaming(self, with_others: bool) -> list[Job]:
        """Those that this host has posted. The other stubs are of jobs that one here merely waits for."""
        posted = [job for job in self._job_table.stubs.values() if job.route and job.route.number]
        return posted + [forwarded.job for forwarded in self._queue.forwarded_jobs.values() if with_others]

    def _hosts_to_clear(self, user: str) -> list[str]:
        """One that is cut off takes no submits, so its last word on who has jobs there still holds."""
        heartbeats = self._roster.heartbeats
        others = [host for host in heartbeats if not self._roster.silence(host) or heartbeats[host].counts.get(user)]
        return [self._name, *others]

    async def _cancel(self, host: str, caller: Caller, ids: Sequence[int]) -> None:
        """Without a word, since the sentence about their sweep or their owner covers them."""
        await self._tell(host, caller, protocol.Cancel(), ids)

    async def _tell(self, host: str, caller: Caller, request: Change, ids: Sequence[int]) -> str:
        own = request if isinstance(request, protocol.Edit) else request.but(ids=tuple(ids))
        if host != self._name:
            return (await self._exchange.relay.ask(host, caller, own, protocol.Message))[0].text
        (message,) = [part async for part in answer_here(self._daemon, caller, own)]
        assert isinstance(message, protocol.Message)
        return message.text

    async def _recall(self, caller: Caller, ids: Sequence[int]) -> dict[int, str]:
        """Returns their places, once none is in the shared queue or on its way to or from it."""
        deadline = time.monotonic() + RECALL_PATIENCE_S
        while True:
            places = await places_of(self._daemon, self._exchange, ids)
            if not (moving := [any_id for any_id, place in places.items() if self._is_moving(any_id, place)]):
                return places
            if time.monotonic() > deadline:
                raise Unavailable(f"Job {moving[0]} cannot be fetched from the shared queue: try again later.")
            with needing_redis(self._exchange, moving):
                forwarded_jobs = await self._exchange.store.forwarded_jobs([i for i in moving if places[i] == ANY_HOST])
                for forwarded in forwarded_jobs:
                    # The uid settles it for a job submitted here, whose owner may have got another name since.
                    from_here = self._queue.submitter(self._job_table.jobs.get(forwarded.job.id))
                    (caller if from_here else toward(caller, forwarded.job.account.name)).must_own(forwarded.job)
                recalled = [await self._queue.recall(forwarded) for forwarded in forwarded_jobs]
            if any(recalled):
                deadline = time.monotonic() + RECALL_PATIENCE_S
            else:
                await asyncio.sleep(RECALL_POLL_S)

    def _is_moving(self, any_id: int, place: str) -> bool:
        return place in (ANY_HOST, UNPOSTED) or (place == self._name and any_id in self._job_table.stubs)


def _by_host(places: dict[int, str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for any_id, host in places.items():
        groups[host].append(any_id)
    return groups
