"""This host's copy of the shared queue, and its taking of jobs from it, so that exactly one host has each.

The taker's name stays on a job in Redis until it has stored the job, so a crash in between loses nothing.
"""

import asyncio
import math
import time
from collections.abc import Iterable, Sequence

from gpuq.cluster.eligibility import Eligibility
from gpuq.cluster.identity import known_account
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.admit import acknowledge
from gpuq.daemon.scheduler_inputs import as_waiting
from gpuq.host.accounts import group_names
from gpuq.models.cluster import ForwardedJob
from gpuq.models.job import ANY_HOST, Job
from gpuq.models.request import Account
from gpuq.scheduler.admission import gpu_quota, refusal
from gpuq.scheduler.snapshot import Start
from gpuq.store.shared import SharedStore

# Before a host takes a job onto a card that is in use, one with an empty card gets this long to be first.
DEFERENCE_S = 0.15


class SharedQueue:
    def __init__(self, daemon: Daemon, store: SharedStore, moving: asyncio.Lock, eligibility: Eligibility) -> None:
        self._daemon, self._job_table, self._store, self._name = daemon, daemon.job_table, store, store.host
        self._moving, self._eligibility = moving, eligibility
        self._version: int | None = None
        self._seen_at: dict[int, float] = {}
        self.forwarded_jobs: dict[int, ForwardedJob] = {}
        self.objections: dict[int, str] = {}
        self.quota_users: set[str] = set()  # whose count of cards in Redis a take has changed

    async def refresh(self, version: int) -> None:
        if version == self._version:
            return
        routes = await self._store.queue()
        known = {
            job_id for job_id, forwarded in self.forwarded_jobs.items() if forwarded.route.number == routes.get(job_id)
        }
        new = {
            forwarded.job.id: forwarded
            for forwarded in await self._store.forwarded_jobs([i for i in routes if i not in known])
        }
        for job_id in self.forwarded_jobs.keys() - known:
            self._drop(job_id)
        self.forwarded_jobs |= new
        self._seen_at |= dict.fromkeys(new, time.monotonic())
        self._version = version
        self.offer(new)

    def offer(self, ids: Iterable[int]) -> None:
        """Puts those that could run here before the policy, beside this host's own jobs."""
        backlog = self._job_table.backlog
        for job_id in ids:
            forwarded = self.forwarded_jobs[job_id]
            if self._job_table.has(job_id):
                continue
            if objection := self._objection(forwarded):
                self.objections[job_id] = objection
                backlog.remove(job_id)
            elif not (waiting := backlog.get(job_id)) or waiting.groups != group_names(forwarded.job.account):
                self.objections.pop(job_id, None)
                backlog.add(as_waiting(forwarded.job, None))
                self._daemon.scheduler.wake()

    def _objection(self, forwarded: ForwardedJob) -> str | None:
        job, daemon = forwarded.job, self._daemon
        if job.resources.host not in (ANY_HOST, self._name):
            return f"it is for {job.resources.host}"
        cards, rules, account = daemon.monitor.attribution.cards, daemon.settings.scheduling, job.account
        if refusal(job.resources, account.name, group_names(account), cards, rules, daemon.monitor.total_ram_mib):
            return "it can never fit there"
        submitter = self.submitter(self._job_table.jobs.get(job.id))
        return self._eligibility.objection(forwarded, submitter, daemon.settings.hosts.first_uid)

    def submitter(self, stub: Job | None) -> Account | None:
        """If it was submitted here. A forwarded job's word is not enough, and its groups may be another host's."""
        return stub.account if stub and stub.route and stub.route.origin == self._name else None

    def clear(self) -> None:
        for job_id in list(self.forwarded_jobs):
            self._drop(job_id)
        self._version = None

    def _drop(self, job_id: int) -> None:
        if self.forwarded_jobs.pop(job_id, None):
            del self._seen_at[job_id]
            self.objections.pop(job_id, None)
            if not self._job_table.has(job_id):
                self._job_table.backlog.remove(job_id)
                self._daemon.scheduler.wake()

    async def take_one(self, starts: Sequence[Start]) -> bool:
        """One at a time, so that hosts take turns. Returns whether to come back soon."""
        in_use = {index for run in self._daemon.attempts.all for index in run.job.attempt.gpus}
        for start in starts:
            # The plan can be older than an edit of the job.
            if not (forwarded := self.forwarded_jobs.get(start.job)) or not self._job_table.backlog.get(start.job):
                continue
            if in_use.intersection(start.gpus) and time.monotonic() - self._seen_at[start.job] < DEFERENCE_S:
                return True
            async with self._moving:
                if await self._take_within_quota(forwarded, start):
                    await self._keep(start.job, to_run=True)
                    return True
        return False

    async def _take_within_quota(self, forwarded: ForwardedJob, start: Start) -> bool:
        account, runs = forwarded.job.account, self._daemon.attempts.all
        cards = {index for run in runs if run.job.account.name == account.name for index in run.job.attempt.gpus}
        quota = gpu_quota(account.name, group_names(account), self._daemon.settings.scheduling)
        if quota == math.inf or cards.issuperset(start.gpus):
            return await self._store.take(forwarded)
        self.quota_users.add(account.name)
        return await self._store.take(forwarded, len(cards.union(start.gpus)), int(quota))

    async def recall(self, forwarded: ForwardedJob) -> bool:
        """Takes it out of the queue in order to change it. It is posted again if it still waits afterwards."""
        async with self._moving:
            if not await self._store.take(forwarded):
                return False
            await self._keep(forwarded.job.id, to_run=False)
            return True

    async def locate(self, ids: Sequence[int]) -> dict[int, str]:
        """The host that has each, or ANY_HOST. This one has by then stored any that it had only just taken."""
        located = await self._store.locate(ids)
        await self.recover([any_id for any_id in located if located[any_id] == (self._name, True)])
        return {any_id: place for any_id, (place, _) in located.items()}

    async def recover(self, taken: Sequence[int]) -> None:
        """Stores jobs that this host took without hearing Redis's answer, or just before it died."""
        for job_id in taken:
            async with self._moving:
                await self._keep(job_id, to_run=False)

    async def _keep(self, job_id: int, to_run: bool) -> None:
        if not (unpacked := await self._store.unpack(job_id)):
            return
        (forwarded, environment), daemon = unpacked, self._daemon
        known = self._job_table.jobs.get(job_id) or daemon.journal.unsaved(job_id)
        known = known or next(iter(await daemon.journal.read(lambda store: store.jobs([job_id]))), None)
        job, account = forwarded.job, self.submitter(known)
        if to_run and not account:
            found = known_account(job.account, daemon.settings.hosts.first_uid)
            account = None if isinstance(found, str) else found
        self._drop(job_id)
        if not known or _stands_for(known, forwarded):
            daemon.state.last_id = max(daemon.state.last_id, job_id)
            if environment:
                daemon.journal.changes.environments[job.environment] = environment
            route = forwarded.route.but(taken=to_run and account is not None)
            self._job_table.put(job.but(account=account or job.account, route=route))
            daemon.scheduler.step()
        await acknowledge(daemon)
        await self._store.stow(job_id)


def _stands_for(known: Job, forwarded: ForwardedJob) -> bool:
    """Any other record shows that this host has stored the forwarded job already."""
    return bool(known.route and known.away and not known.ended_at and known.route.number <= forwarded.route.number)
