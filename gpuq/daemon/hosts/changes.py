"""Cancels, holds and edits of jobs that may be on any host, or in the shared queue."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence

from redis import RedisError

from gpuq import protocol
from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.hosts.exchange import Exchange
from gpuq.daemon.hosts.places import places_of
from gpuq.daemon.requests import answer_here
from gpuq.errors import Unavailable
from gpuq.records.base import Record
from gpuq.records.job import ANY_HOST, UNPOSTED

RECALL_PATIENCE_S = 5

Parts = AsyncGenerator[Record, None]
Change = protocol.Cancel | protocol.Hold | protocol.Release | protocol.Edit


class Changes:
    def __init__(self, daemon: Daemon, exchange: Exchange) -> None:
        self._daemon, self._book, self._exchange = daemon, daemon.book, exchange
        self._name, self._relay, self._queue = exchange.name, exchange.relay, exchange.queue

    async def change(self, caller: Caller, request: Change, everywhere: bool) -> Parts:
        ids = [request.id] if isinstance(request, protocol.Edit) else list(request.ids)
        all_mine = isinstance(request, protocol.Cancel) and request.all_mine
        sweeps = [
            sweep
            for sweep in self._book.sweeps.values()
            if sweep.id in ids or (all_mine and caller.owns(sweep.template))
        ]
        for sweep in sweeps:
            caller.must_own(sweep.template)
        texts = []
        with self._queue.holding_back():
            carried = [job.id for sweep in sweeps for job in self._book.members_of(sweep.id) if job.away]
            if all_mine:
                carried += [job_id for job_id, parcel in self._queue.parcels.items() if caller.owns(parcel.job)]
                carried += [job.id for job in self._book.stubs.values() if job.away == UNPOSTED and caller.owns(job)]
            places = await self._recall(caller, [*ids, *carried])
            groups: dict[str, list[int]] = defaultdict(list)
            for any_id in ids:
                groups[places[any_id] if everywhere else self._name].append(any_id)
            if all_mine:
                groups |= {
                    host: groups[host]
                    for host in [self._name, *(self._exchange.roster.bulletins if everywhere else ())]
                }
            for host in sorted(groups, key=lambda host: host != self._name):
                texts.append(await self._tell(host, caller, request, groups[host]))
            if isinstance(request, protocol.Cancel):
                for host in {places[job_id] for job_id in carried} - {self._name}:
                    there = [job_id for job_id in carried if places[job_id] == host]
                    await self._tell(host, caller, protocol.Cancel(), there)
                # Members of another host's sweep, recalled from the queue.
                await self._tell(self._name, caller, protocol.Cancel(), [i for i in carried if self._book.has(i)])
        telling = [text for text in texts if text != protocol.NOTHING_TO_CANCEL] or texts[:1]
        yield protocol.Message(text=" ".join(telling))

    async def _tell(self, host: str, caller: Caller, request: Change, ids: Sequence[int]) -> str:
        own = request if isinstance(request, protocol.Edit) else request.but(ids=tuple(ids))
        if host != self._name:
            return (await self._relay.ask(host, caller, own, protocol.Message))[0].text
        (message,) = [part async for part in answer_here(self._daemon, caller, own)]
        assert isinstance(message, protocol.Message)
        return message.text

    async def _recall(self, caller: Caller, ids: Sequence[int]) -> dict[int, str]:
        """Returns their places, once none is in the shared queue or on its way to or from it."""
        deadline = time.monotonic() + RECALL_PATIENCE_S
        while True:
            places = await places_of(self._daemon, self._exchange, ids)
            moving = [
                i
                for i, place in places.items()
                if place in (ANY_HOST, UNPOSTED) or (place == self._name and i in self._book.stubs)
            ]
            if not moving:
                return places
            try:
                parcels = await self._exchange.store.parcels([i for i in moving if places[i] == ANY_HOST])
                for parcel in parcels:
                    caller.must_own(parcel.job)
                for parcel in parcels:
                    if await self._queue.recall(parcel):
                        deadline = time.monotonic() + RECALL_PATIENCE_S
            except (RedisError, OSError):
                deadline = 0
            if time.monotonic() > deadline:
                raise Unavailable(f"Job {moving[0]} is in the shared Redis, which does not answer: try again later.")
            await asyncio.sleep(0.01)
