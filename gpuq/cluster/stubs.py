"""Finds where jobs are, and keeps the stubs of those on other hosts up to date until they end.

A job's place is a host's name, ANY_HOST while it is in the shared queue, or UNPOSTED on its way there.
"""

import time
from collections.abc import Iterable, Sequence

from gpuq.cluster.membership import Link
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.daemon.cluster import LocalQueue
from gpuq.daemon.lookup import Lookup, job_of
from gpuq.errors import Refused
from gpuq.models.job import ANY_HOST, UNPOSTED, Job, Result, Stub, job_or_stub
from gpuq.models.states import Reason, State
from gpuq.models.sweep import Sweep

# An ending expires by the shared Redis's clock, which can jump before this host has read it.
ASK_AGAIN_S = 60

_VANISHED = Result(state=State.FAILED, reason=Reason.LOST, message="no host or shared queue knows of it any more")


class Stubs:
    def __init__(self, link: Link, queue: SharedQueue, local: LocalQueue) -> None:
        self._link, self._store, self._name, self._roster = link, link.store, link.name, link.roster
        self._queue, self._job_table = queue, local.job_table
        self._lookup = Lookup(local.journal, local.state, local.job_table)
        self.asked: dict[int, tuple[str, float]] = {}  # which host was asked for each job's ending, and when

    async def find(self, any_id: int) -> Job | Sweep | None:
        try:
            return await self._lookup.find(any_id)
        except Refused:
            return None

    async def places_of(self, ids: Iterable[int]) -> dict[int, str]:
        """An id that names nothing counts as this host's, whose handler then refuses it."""
        places = {any_id: await self._place_if_here(any_id) for any_id in ids}
        if unknown := [any_id for any_id, place in places.items() if not place]:
            with self._link.needed_for(unknown[0]):
                places |= await self._queue.locate(unknown)
        return {any_id: place or self._name for any_id, place in places.items()}

    async def _place_if_here(self, any_id: int) -> str | None:
        if not (subject := await self.find(any_id)):
            return None
        if isinstance(stub := job_or_stub(job_of(subject)), Stub):
            return UNPOSTED if stub.place == UNPOSTED else None  # a posted job may have moved since
        return self._name

    async def update(self) -> None:
        """Ends each stub whose job has ended or is lost, and asks the hosts of the rest to announce their endings."""
        queued = self._queue.forwarded_jobs
        stubs = [stub for stub in self._job_table.stubs.values() if stub.place != UNPOSTED and stub.id not in queued]
        self.asked = {stub.id: self.asked[stub.id] for stub in stubs if stub.id in self.asked}
        if not stubs:
            return
        ids = [stub.id for stub in stubs]
        results, places = await self._store.endings(ids), await self._store.locate(ids)
        hosts = {place for place, _ in places.values()} | {stub.place for stub in stubs}
        retired = {host for host in self._roster.retired & hosts if await self._store.is_retired(host)}
        to_ask, now = {}, time.monotonic()
        for stub in stubs:
            if self._job_table.stubs.get(stub.id) is not stub:
                continue
            place, posted = places.get(stub.id, (None, False))
            if not posted:
                # The job has never left its host, or else Redis has lost its data. A job that was in the shared queue
                # may have been taken, so it is never posted again.
                place = None if stub.place == ANY_HOST else stub.place
            if result := results.get(stub.id) or _loss(place, retired):
                self._job_table.put(stub.record.ended_as(result, time.time()))
            elif place and place not in (ANY_HOST, self._name):
                if place != stub.place:
                    self._job_table.put(stub.record_at(place))
                asked, at = self.asked.get(stub.id, (None, now))
                if asked != place or now - at > ASK_AGAIN_S:
                    to_ask[stub.id] = place
            self._job_table.fill(stub.record.sweep or 0)
        if to_ask:
            await self._store.request_endings(to_ask)
            self.asked |= {any_id: (place, now) for any_id, place in to_ask.items()}

    async def endings(self, wanted: Sequence[int]) -> dict[int, Result]:
        """How this host's jobs have ended, for the stubs that other hosts have of them."""
        results = {any_id: await self._ending(any_id) for any_id in wanted if not self._job_table.is_open(any_id)}
        return {any_id: result for any_id, result in results.items() if result}

    async def _ending(self, any_id: int) -> Result | None:
        if not (subject := await self.find(any_id)):
            return _VANISHED
        state = subject.result if isinstance(subject, Sweep) else subject.state
        return Result(state=state) if state and state.ended else None


def _loss(place: str | None, retired: set[str]) -> Result | None:
    if place in retired:
        return _VANISHED.but(message=f"it was on {place}, which is retired")
    return None if place else _VANISHED
