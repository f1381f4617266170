"""Stubs stand for jobs that other hosts have, so that sweeps and dependencies here can wait for them."""

import time
from collections.abc import Mapping, Sequence

from redis import RedisError

from gpuq.cluster.roster import Roster
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.lookup import find
from gpuq.errors import Refused, Unavailable
from gpuq.models.job import ANY_HOST, UNPOSTED, Job, Result, Route
from gpuq.models.states import Reason, State
from gpuq.models.sweep import Sweep
from gpuq.store.shared import ENDING_KEPT_S, SharedStore

_VANISHED = Result(state=State.FAILED, reason=Reason.LOST, message="no host or shared queue knows of it any more")


class Stubs:
    def __init__(self, daemon: Daemon, store: SharedStore, roster: Roster, queue: SharedQueue) -> None:
        self._daemon, self._job_table, self._store, self._name = daemon, daemon.job_table, store, store.host
        self._roster, self._queue = roster, queue
        self._asked: dict[int, tuple[str, float]] = {}  # whom for its ending, and when
        self.are_new = False

    async def elsewhere(self, ids: Sequence[int]) -> dict[int, str]:
        """Those of which this host has no record, with their places."""
        unknown = []
        for any_id in ids:
            try:
                await find(self._daemon, any_id)
            except Refused:
                unknown.append(any_id)
        try:
            located = await self._queue.locate(unknown) if unknown else {}
        except RedisError, OSError:
            raise Unavailable("Nothing was submitted, because the shared Redis does not answer: try again.") from None
        return {any_id: place for any_id, place in located.items() if place != self._name}

    def watch(self, places: Mapping[int, str], dependent: Job) -> dict[int, Job]:
        """Makes a stub for each, of which only the id and the ending will matter."""
        blank = dependent.but(after=(), after_any=(), holder=None, name="elsewhere")
        watched = {}
        for any_id, place in places.items():
            if not (known := self._job_table.jobs.get(any_id) or self._daemon.journal.unsaved(any_id)):
                self._job_table.put(known := blank.but(id=any_id, route=Route(origin="", away=place)))
                self.are_new = True
            watched[any_id] = known
        return watched

    async def follow(self) -> None:
        self.are_new, queued = False, self._queue.forwarded_jobs
        stubs = [job for job in self._job_table.stubs.values() if job.away != UNPOSTED and job.id not in queued]
        self._asked = {job.id: self._asked[job.id] for job in stubs if job.id in self._asked}
        if not stubs:
            return
        ids = [job.id for job in stubs]
        results, places = await self._store.endings(ids), await self._store.locate(ids)
        hosts = {place for place, _ in places.values()} | {stub.away for stub in stubs}
        retired = {host for host in self._roster.retired & hosts if await self._store.is_retired(host)}
        to_ask, now = {}, time.monotonic()
        for stub in stubs:
            if self._job_table.jobs.get(stub.id) is not stub:
                continue
            place, posted = places.get(stub.id, (None, False))
            if not posted:
                # It has never left its host, or else Redis has lost its data. One that was in the shared queue
                # may have been taken, so it is never posted again.
                place = None if stub.away == ANY_HOST else stub.away
            if result := results.get(stub.id) or self._loss(place, retired):
                self._job_table.put(stub.but(state=result.state, result=result, ended_at=time.time()))
            elif place and place not in (ANY_HOST, self._name):
                if place != stub.away:
                    self._job_table.put(stub.at(place))
                asked, at = self._asked.get(stub.id, (None, now))
                if asked != place or now - at > ENDING_KEPT_S / 2:
                    to_ask[stub.id] = place
            self._job_table.fill(stub.sweep or 0)
        if to_ask:
            await self._store.want(to_ask)
            self._asked |= {any_id: (place, now) for any_id, place in to_ask.items()}

    def _loss(self, place: str | None, retired: set[str]) -> Result | None:
        if place in retired:
            return _VANISHED.but(message=f"it was on {place}, which is retired")
        return None if place else _VANISHED

    def ask_again(self) -> None:
        """Endings are not kept for long, and one may have been missed."""
        self._asked.clear()

    async def endings(self, wanted: Sequence[int]) -> dict[int, Result]:
        results = {any_id: await self._ending(any_id) for any_id in wanted if not self._job_table.is_open(any_id)}
        return {any_id: result for any_id, result in results.items() if result}

    async def _ending(self, any_id: int) -> Result | None:
        try:
            subject = await find(self._daemon, any_id)
        except Refused:
            return _VANISHED
        state = subject.result if isinstance(subject, Sweep) else subject.state
        return Result(state=state) if state and state.ended else None
