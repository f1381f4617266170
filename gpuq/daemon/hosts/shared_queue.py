"""Moves jobs between this host's records and the shared queue, so that exactly one host has each.

The sender first stores a stub in the job's place, and then posts it until Redis has it. The taker's name stays
on the job in Redis until it has stored the job. A crash between any two steps is made good by repeating them.
"""

import asyncio
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gpuq.daemon.core import Daemon
from gpuq.daemon.hosts.eligibility import Eligibility, local_account
from gpuq.daemon.policy_inputs import as_waiting, group_names
from gpuq.daemon.requests.admit import acknowledge
from gpuq.policy.admission import gpu_quota, refusal
from gpuq.policy.snapshot import Start
from gpuq.records.hosts import Parcel
from gpuq.records.job import ANY_HOST, UNPOSTED, Job
from gpuq.records.states import State
from gpuq.store.records import Store
from gpuq.store.shared import SharedStore

POSTS_A_ROUND = 100
# Before a host takes a job onto a card that is in use, one with an empty card gets this long to be first.
DEFERENCE_S = 0.15


class SharedQueue:
    def __init__(self, daemon: Daemon, store: SharedStore, name: str, eligibility: Eligibility) -> None:
        self._daemon, self._book, self._store, self._name = daemon, daemon.book, store, name
        self._eligibility = eligibility
        self._moving = asyncio.Lock()
        self._version: int | None = None
        self._seen_at: dict[int, float] = {}
        self.parcels: dict[int, Parcel] = {}
        self.objections: dict[int, str] = {}
        self.quota_users: set[str] = set()  # whose count of cards in Redis a take has changed
        self._held_back = 0

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Keeps recalled jobs here while they are changed."""
        self._held_back += 1
        try:
            yield
        finally:
            self._held_back -= 1

    async def post(self) -> bool:
        """Returns whether more are left."""
        book = self._book
        async with self._moving:
            room = 0 if self._held_back else POSTS_A_ROUND
            for job in list(book.leaving.values()):
                if not room:
                    break
                if job.trip and self._within_sweeps_bound(job):
                    room -= 1
                    book.put(job.but(trip=job.trip.but(number=job.trip.number + 1, away=UNPOSTED)))
            if not (stubs := [job for job in book.stubs.values() if job.away == UNPOSTED]):
                return False
            await acknowledge(self._daemon)
            for stub in stubs:
                environment = await self._daemon.journal.read(partial(_environment, stub.environment))
                parcel = Parcel(job=stub.at(None), search_path=environment.get("PATH", ""))
                await self._store.post(parcel, json.dumps(environment, sort_keys=True).encode())
                book.put(stub.at(ANY_HOST))
                if stub.id in self.parcels:  # posted before, with no answer
                    self.offer([stub.id])
        return bool(book.leaving)

    def _within_sweeps_bound(self, job: Job) -> bool:
        sweep = self._book.sweeps.get(job.sweep or 0)
        if not sweep or not sweep.max_running:
            return True
        out = [member for member in self._book.members_of(sweep.id) if member.away or member.state is State.RUNNING]
        return len(out) < sweep.max_running

    async def refresh(self, version: int) -> None:
        if version == self._version:
            return
        trips = await self._store.queue()
        known = {
            job_id: p for job_id, p in self.parcels.items() if p.job.trip and p.job.trip.number == trips.get(job_id)
        }
        new = await self._store.parcels([job_id for job_id in trips if job_id not in known])
        for job_id in self.parcels.keys() - known.keys():
            self._drop(job_id)
        self.parcels |= {parcel.job.id: parcel for parcel in new}
        self._seen_at |= dict.fromkeys((parcel.job.id for parcel in new), time.monotonic())
        self._version = version
        self.offer([parcel.job.id for parcel in new])

    def offer(self, ids: Sequence[int]) -> None:
        """Puts those that could run here before the policy, beside this host's own jobs."""
        backlog = self._book.backlog
        for job_id in ids:
            parcel = self.parcels[job_id]
            if self._book.has(job_id):
                continue
            if objection := self._objection(parcel):
                self.objections[job_id] = objection
                backlog.remove(job_id)
            elif not backlog.get(job_id):
                self.objections.pop(job_id, None)
                backlog.add(as_waiting(parcel.job, None))
                self._daemon.scheduler.wake()

    def _objection(self, parcel: Parcel) -> str | None:
        job, daemon = parcel.job, self._daemon
        if job.resources.host not in (ANY_HOST, self._name):
            return f"it is for {job.resources.host}"
        cards, rules, account = daemon.monitor.survey.cards, daemon.settings.scheduling, job.account
        if refusal(job.resources, account.name, group_names(account), cards, rules, daemon.monitor.total_ram_mib):
            return "it can never fit there"
        if job.trip and job.trip.origin == self._name:
            return None
        return self._eligibility.objection(parcel, daemon.settings.hosts.first_uid)

    def clear(self) -> None:
        for job_id in list(self.parcels):
            self._drop(job_id)
        self._version = None

    def _drop(self, job_id: int) -> None:
        if self.parcels.pop(job_id, None):
            del self._seen_at[job_id]
            self.objections.pop(job_id, None)
            if not self._book.has(job_id):
                self._book.backlog.remove(job_id)
                self._daemon.scheduler.wake()

    async def take_one(self, starts: Sequence[Start]) -> bool:
        """One at a time, so that hosts take turns. Returns whether to come back soon."""
        runs = self._daemon.runs.all
        in_use = {index for run in runs for index in run.job.attempt.gpus}
        for start in starts:
            if not (parcel := self.parcels.get(start.job)):
                continue
            if in_use.intersection(start.gpus) and time.monotonic() - self._seen_at[start.job] < DEFERENCE_S:
                return True
            account = parcel.job.account
            cards = {index for run in runs if run.job.account.name == account.name for index in run.job.attempt.gpus}
            quota = gpu_quota(account.name, group_names(account), self._daemon.settings.scheduling)
            bounded = quota < math.inf and not cards.issuperset(start.gpus)
            if bounded:
                self.quota_users.add(account.name)
            async with self._moving:
                if await self._store.take(parcel, len(cards.union(start.gpus)), int(quota) if bounded else None):
                    await self._keep(start.job, to_run=True)
                    return True
        return False

    async def recall(self, parcel: Parcel) -> bool:
        """Takes it out of the queue in order to change it. It is posted again if it still waits afterwards."""
        async with self._moving:
            if not await self._store.take(parcel):
                return False
            await self._keep(parcel.job.id, to_run=False)
            return True

    async def recover(self, taken: Sequence[int]) -> None:
        """Jobs that this host took without hearing Redis's answer, or just before it died."""
        for job_id in taken:
            async with self._moving:
                await self._keep(job_id, to_run=False)

    async def _keep(self, job_id: int, to_run: bool) -> None:
        if not (unpacked := await self._store.unpack(job_id)):
            return
        parcel, environment = unpacked
        job, daemon = parcel.job, self._daemon
        assert job.trip
        if to_run and job.trip.origin != self._name:
            account = await asyncio.to_thread(local_account, job.account, daemon.settings.hosts.first_uid)
            to_run = not isinstance(account, str)
            job = job if isinstance(account, str) else job.but(account=account)
        known = self._book.jobs.get(job_id) or daemon.journal.unsaved(job_id)
        if not known:
            known = next(iter(await daemon.journal.read(lambda store: store.jobs([job_id]))), None)
        self._drop(job_id)
        assert job.trip
        if not known or (known.away and not known.ended_at and known.trip and known.trip.number <= job.trip.number):
            daemon.journal.changes.environments[job.environment] = environment
            self._book.put(job.but(trip=job.trip.but(taken=to_run)))
            daemon.scheduler.step()
        await acknowledge(daemon)
        await self._store.stow(job_id)


def _environment(digest: str, store: Store) -> dict[str, str]:
    return store.environment(digest) or {}
