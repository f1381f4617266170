"""Moves jobs into and out of the shared queue, so that exactly one host has each job, even after a crash.

To post a job, a host first stores a stub in its place, and then sends the job until Redis has it. When a host takes a
job, Redis keeps the job under that host's name until the host confirms that it has stored it.
"""

import asyncio
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from gpuq.cluster.eligibility import Eligibility, known_account
from gpuq.cluster.membership import Link
from gpuq.cluster.messages import ForwardedJob
from gpuq.cluster.quotas import Quotas
from gpuq.daemon.cluster import LocalQueue
from gpuq.models.job import ANY_HOST, UNPOSTED, Job, Stub, job_or_stub
from gpuq.models.request import Account
from gpuq.models.states import State
from gpuq.scheduler.snapshot import Start

POSTS_A_ROUND = 16
# Every host considers every job in the shared queue, so the tail of a long queue waits where it was submitted.
MOST_ALIKE, MOST_A_USER = 64, 500
# A host waits this long before it takes a job onto a card that is in use, so that one with an empty card is first.
BUSY_CARD_DELAY_S = 0.15


class SharedQueue:
    def __init__(self, link: Link, eligibility: Eligibility, quotas: Quotas, local: LocalQueue) -> None:
        self._link, self._store, self._name, self._eligibility = link, link.store, link.name, eligibility
        self._configuration, self._journal, self._state = local.configuration, local.journal, local.state
        self._job_table, self._attempts, self._quotas = local.job_table, local.attempts, quotas
        self._moving = asyncio.Lock()  # held while a job enters or leaves this host
        self._kept_here: list[Callable[[Job], bool]] = []
        self._version: int | None = None
        self._seen_at: dict[int, float] = {}
        self.deferred: set[int] = set()  # over MOST_ALIKE or MOST_A_USER, and not tried again until this is cleared
        self.forwarded_jobs: dict[int, ForwardedJob] = {}  # this host's copy of the shared queue
        self.objections: dict[int, str] = {}  # why this host cannot run a job

    def waiting_jobs(self, user: str | None) -> list[Job]:
        """The jobs in the shared queue, and those on their way there from this host."""
        jobs = {job_id: forwarded.job for job_id, forwarded in self.forwarded_jobs.items()}
        jobs |= {stub.id: stub.record for stub in self._stubs_at(UNPOSTED)}
        return [job for job in jobs.values() if user in (None, job.account.name)]

    def _stubs_at(self, *places: str) -> list[Stub]:
        return [stub for stub in self._job_table.stubs.values() if stub.place in places]

    @contextmanager
    def keeping_here(self, matches: Callable[[Job], bool]) -> Iterator[None]:
        """Keeps jobs from being posted while they are changed."""
        self._kept_here.append(matches)
        try:
            yield
        finally:
            self._kept_here.remove(matches)
            self._link.sync_due.set()

    async def post(self) -> None:
        async with self._moving:
            for number, job in enumerate(self._due_to_post(), 1):
                assert job.route
                self._job_table.put(job.but(route=job.route.but(number=job.route.number + 1, away=UNPOSTED)))
                if number == POSTS_A_ROUND:
                    self._link.sync_due.set()
                    break
            if stubs := self._stubs_at(UNPOSTED):
                await self._job_table.flush()
                for stub in stubs:
                    await self._send(stub)

    def _due_to_post(self) -> Iterator[Job]:
        if not (ready := [job for job in self._job_table.to_post.values() if job.id not in self.deferred]):
            return
        queued = [stub.record for stub in self._stubs_at(UNPOSTED, ANY_HOST)]
        alike, by_user = Counter(map(_request_key, queued)), Counter(job.account.name for job in queued)
        for job in ready:
            if any(matches(job) for matches in self._kept_here) or self._sweep_is_full(job):
                continue
            key, user = _request_key(job), job.account.name
            if alike[key] >= MOST_ALIKE or by_user[user] >= MOST_A_USER:
                self.deferred.add(job.id)
                continue
            alike[key] += 1
            by_user[user] += 1
            yield job

    def _sweep_is_full(self, job: Job) -> bool:
        """Any host may start a posted job, so each counts against --max-running."""
        sweep = self._job_table.sweeps.get(job.sweep or 0)
        if not sweep or not sweep.max_running:
            return False
        members = self._job_table.members_of(sweep.id)
        return sum(isinstance(member, Stub) or member.state is State.RUNNING for member in members) >= sweep.max_running

    async def _send(self, stub: Stub) -> None:
        environment = await self._journal.read(lambda store: store.environment(stub.record.environment))
        forwarded = ForwardedJob(job=stub.record_at(None), search_path=(environment or {}).get("PATH", os.defpath))
        # If a repair of the store has lost the environment, the job must fail, and not run with an empty one.
        text = b"" if environment is None else json.dumps(environment, sort_keys=True).encode()
        await self._store.post(forwarded, text)
        self._job_table.put(stub.record_at(ANY_HOST))

    async def refresh(self, version: int) -> None:
        """Brings the copy of the shared queue up to date."""
        if version == self._version:
            return
        posted = await self._store.queue()
        known = {job_id for job_id, each in self.forwarded_jobs.items() if each.route.number == posted.get(job_id)}
        new = {each.job.id: each for each in await self._store.forwarded_jobs([i for i in posted if i not in known])}
        for job_id in self.forwarded_jobs.keys() - known:
            self._drop(job_id)
        self.forwarded_jobs |= new
        self._seen_at |= dict.fromkeys(new, time.monotonic())
        self._version = version
        self.offer(new)

    def offer(self, ids: Iterable[int]) -> None:
        """Lets the scheduler consider those that could run here, beside this host's own jobs."""
        for job_id in ids:
            if job_id in self._job_table.jobs:
                continue
            forwarded = self.forwarded_jobs[job_id]
            if objection := self._objection(forwarded):
                self.objections[job_id] = objection
                self._job_table.remove_shared(job_id)
            else:
                self.objections.pop(job_id, None)
                self._job_table.add_shared(forwarded.job)

    def _objection(self, forwarded: ForwardedJob) -> str | None:
        if (host := forwarded.job.resources.host) not in (ANY_HOST, self._name):
            return f"it is for {host}"
        return self._eligibility.objection(forwarded, self.submitter(self._job_table.record(forwarded.job.id)))

    def submitter(self, own_record: Job | None) -> Account | None:
        """The job's account, if it was submitted here. The shared copy is not trusted to say so."""
        return own_record.account if own_record and own_record.route and own_record.route.origin == self._name else None

    def clear(self) -> None:
        for job_id in list(self.forwarded_jobs):
            self._drop(job_id)
        self._version = None

    def _drop(self, job_id: int) -> None:
        if self.forwarded_jobs.pop(job_id, None):
            del self._seen_at[job_id]
            self.objections.pop(job_id, None)
            self._job_table.remove_shared(job_id)

    async def take_one(self, starts: Sequence[Start], start_jobs: Callable[[], None]) -> bool:
        """Takes one job at a time, so that hosts take turns. Returns whether to try again soon."""
        in_use = {index for run in self._attempts.all for index in run.job.attempt.gpus}
        for start in starts:
            # The plan can be older than an edit of the job.
            if not (forwarded := self.forwarded_jobs.get(start.job)) or not self._job_table.backlog.get(start.job):
                continue
            if in_use.intersection(start.gpus) and time.monotonic() - self._seen_at[start.job] < BUSY_CARD_DELAY_S:
                return True
            async with self._moving:
                counted = () if forwarded.job.resources.preemptible else start.gpus
                if await self._quotas.claim(forwarded.job.account, counted) and await self._store.take(forwarded):
                    await self._store_taken(start.job, start_jobs)
                    return True
        return False

    async def recall(self, forwarded: ForwardedJob) -> bool:
        """Takes a job in order to change it. It is posted again if it still waits afterwards."""
        async with self._moving:
            if not await self._store.take(forwarded):
                return False
            await self._store_taken(forwarded.job.id)
            return True

    async def locate(self, ids: Sequence[int]) -> dict[int, str]:
        """The host that has each job, or ANY_HOST. Jobs that this host has just taken are stored first."""
        located = await self._store.locate(ids)
        await self.recover([any_id for any_id in located if located[any_id] == (self._name, True)])
        return {any_id: place for any_id, (place, _) in located.items()}

    async def recover(self, taken: Sequence[int]) -> None:
        """Stores jobs that this host took without getting Redis's answer, or just before it died."""
        for job_id in taken:
            async with self._moving:
                await self._store_taken(job_id)

    async def _store_taken(self, job_id: int, start_jobs: Callable[[], None] | None = None) -> None:
        """With `start_jobs` the job stays here, and one transaction stores and starts it. Without, it is reposted."""
        if not (taken := await self._store.read_taken(job_id)):
            return
        forwarded, environment = taken
        known = self._job_table.record(job_id)
        known = known or next(iter(await self._journal.read(lambda store: store.jobs([job_id]))), None)
        job, account = forwarded.job, self.submitter(known)
        if start_jobs and not account:
            found = known_account(job.account, self._configuration.settings.hosts.first_uid)
            account = None if isinstance(found, str) else found
        self._drop(job_id)
        if not known or _is_stub_of(known, forwarded):
            self._state.last_id = max(self._state.last_id, job_id)
            if environment:
                self._journal.changes.environments[job.environment] = environment
            route = forwarded.route.but(taken=bool(start_jobs and account))
            self._job_table.put(job.but(account=account or job.account, route=route))
            if start_jobs:
                start_jobs()
        await self._job_table.flush()
        await self._store.confirm_taken(job_id)


def _is_stub_of(record: Job, forwarded: ForwardedJob) -> bool:
    """Any other record means that this host has stored the forwarded job already."""
    stub = job_or_stub(record)
    return isinstance(stub, Stub) and not stub.state.ended and stub.route.number <= forwarded.route.number


def _request_key(job: Job) -> Hashable:
    """Jobs with equal keys suit the same hosts, so a job that no host can take defers only others like it."""
    return job.account.name, job.resources, job.command.folder, job.command.argv[0], job.priority, job.front
