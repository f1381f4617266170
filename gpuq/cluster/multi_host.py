"""The daemon's `Cluster` interface for several hosts, and the loop that synchronises with the shared Redis."""

import asyncio
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import override

from redis import RedisError

from gpuq.cluster.eligibility import Eligibility
from gpuq.cluster.membership import LOST_WRITES, SILENT, Link, unusable
from gpuq.cluster.messages import Heartbeat
from gpuq.cluster.overview import Overview
from gpuq.cluster.quotas import Quotas
from gpuq.cluster.relay import Relay
from gpuq.cluster.router import Router
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.cluster.stubs import Stubs
from gpuq.daemon import directory
from gpuq.daemon.caller import ANYONE
from gpuq.daemon.cluster import HERE, Answerer, Cluster, LocalQueue, ThisHost
from gpuq.errors import Refused, Unavailable
from gpuq.models.bookings import BookingView
from gpuq.models.job import ANY_HOST, Job, Route
from gpuq.models.request import Account, Resources
from gpuq.models.views import Status
from gpuq.protocol import Look
from gpuq.scheduler.estimator import RunStats
from gpuq.scheduler.explain import explain
from gpuq.scheduler.fairshare import standings
from gpuq.scheduler.plan import finished_round
from gpuq.scheduler.snapshot import Start
from gpuq.store.records import KEPT_PAST_RUNS

HEARTBEAT_EVERY_S = 1
ROUND_GAP_S = 0.01
REWRITE_EVERY_S = 86400
EXPLAINED_JOBS = 40


class MultiHost(Cluster):
    name: str

    def __init__(self, local: LocalQueue) -> None:
        self._configuration, self._journal, self._state = local.configuration, local.journal, local.state
        self._job_table, self._monitor, self._estimator = local.job_table, local.monitor, local.estimator
        self._link = Link(local.home, local.configuration.settings.hosts)
        self._store, self._roster, self.name = self._link.store, self._link.roster, self._link.name
        self._eligibility = Eligibility(local.configuration, local.monitor, self._on_eligibility_change)
        self._quotas = Quotas(self._link, local)
        self._queue = SharedQueue(self._link, self._eligibility, self._quotas, local)
        self._stubs = Stubs(self._link, self._queue, local)
        self._first_round_over = asyncio.Event()
        self._runs_to_share = [] if self._link.has_ever_joined else list(local.past_runs)
        self._forgotten: list[int] = []
        self._wanted: Sequence[int] = ()  # ids whose endings other hosts wait for
        self._shared_starts: Sequence[Start] = ()
        self._stale_counts: list[str] = []  # users whose count of cards in Redis may date from before this join
        self._eligibility_changed = False
        self._heartbeat_due_at, self._rewritten_at = 0.0, time.monotonic()

    @override
    async def start(self, here: ThisHost, tasks: asyncio.TaskGroup) -> Answerer:
        link, relay, queue, job_table = self._link, Relay(self._link), self._queue, self._job_table
        overview = Overview(here, link, relay, queue)
        router = Router(
            here, self._configuration, self._state, job_table, link, relay, self._stubs, queue, self._quotas, overview
        )
        tasks.create_task(self._run(here))
        tasks.create_task(relay.listen(router.answer_relayed))
        await self._first_round_over.wait()
        return router.answer

    @override
    def use_elsewhere(self) -> Mapping[str, float]:
        return self._roster.standings

    @override
    def cards_elsewhere(self) -> Mapping[str, int]:
        if self._first_round_over.is_set():
            return self._quotas.elsewhere()
        # Jobs can start before the first round, when any quota may be used up on the other hosts.
        return {account.name: sys.maxsize for account in self._job_table.accounts}

    @override
    def bookings_elsewhere(self) -> Sequence[BookingView]:
        now = time.time()
        return [
            each for heard in self._roster.heartbeats.values() for each in heard.status.bookings if each.ends_at > now
        ]

    @override
    def may_start(self, job: Job, gpus: Sequence[int]) -> bool:
        return self._quotas.may_start(job, gpus)

    @override
    def after_step(self, shared_starts: Sequence[Start]) -> None:
        self._shared_starts = shared_starts
        ended = not all(map(self._job_table.is_open, self._wanted))
        if self._job_table.to_post or shared_starts or self._runs_to_share or ended:
            self._link.sync_due.set()

    @override
    def share(self, run_stats: RunStats) -> None:
        self._runs_to_share.append(run_stats)

    @override
    def forget(self, job: Job) -> None:
        if job.route and job.route.number and job.route.origin == self.name:
            self._forgotten.append(job.id)

    @override
    def route(self, job: Job) -> Job:
        host = job.resources.host or (HERE if job.holder else self._configuration.settings.hosts.default)
        route = job.route or Route(origin=self.name)
        if host not in (HERE, self.name) and job.holder:
            raise Refused("A command in a terminal runs on this host: leave out --host.")
        if host in (HERE, self.name) and route.origin == self.name:
            # A host that was asked for is recorded by name, so that a rerun stays here too.
            named = job.resources.host and self.name
            return job.but(resources=job.resources.but(host=named), route=job.route and route.but(taken=True))
        resources = job.resources.but(host=route.origin if host == HERE else host)
        return job.but(resources=resources, route=route.but(taken=False))

    @override
    def refusal(self, account: Account, resources: Resources, here: str | None) -> str | None:
        host, others = resources.host, self._roster.heartbeats
        if host in (None, self.name):
            return here
        if host != ANY_HOST and host not in others:
            if problem := self._link.problem:
                raise Unavailable(f"{host} cannot be found, because {problem}: try again later.")
            return f"There is no host {host}: choose among {', '.join([self.name, *others])}, or any."
        if host != ANY_HOST and not directory.users.get(account.uid):
            return f"No name was found for uid {account.uid}, and {host} needs one: use --host here."
        causes = [here] * (host == ANY_HOST)
        causes += self._roster.refusals(account, resources, self._configuration.settings.scheduling)
        return causes[0] if all(causes) else None

    @override
    def why_untaken(self, job: Job, here: str | None) -> str:
        if self._link.problem:
            return "waits for the shared Redis"
        return self._roster.why_untaken(job, {self.name: here or self._queue.objections.get(job.id)})

    @override
    async def draw_ids(self, number: int) -> int:
        if not (problem := self._link.problem):
            problem = SILENT
            with suppress(RedisError, OSError):
                if first := await self._store.draw_ids(number, self._state.last_id):
                    return first
                problem = unusable(LOST_WRITES)
            self._link.sync_due.set()
        raise Unavailable(f"Nothing was submitted, because {problem}: try again when it is back.")

    @override
    async def find_elsewhere(self, ids: Sequence[int]) -> dict[int, str]:
        unknown = [any_id for any_id in ids if not await self._stubs.find(any_id)]
        try:
            located = await self._queue.locate(unknown) if unknown else {}
        except RedisError, OSError:
            raise Unavailable("Nothing was submitted, because the shared Redis does not answer: try again.") from None
        return {any_id: place for any_id, place in located.items() if place != self.name}

    @override
    def add_stubs(self, places: Mapping[int, str], dependent: Job) -> dict[int, Job]:
        """Only the id and the ending of these stubs matter, so the other fields are copied from the dependent."""
        blank = dependent.but(after=(), after_any=(), after_failure=(), singleton=None, holder=None, name="elsewhere")
        records = {}
        for any_id, place in places.items():
            if not (record := self._job_table.record(any_id)):
                self._job_table.put(record := blank.but(id=any_id, route=Route(origin="", away=place)))
                self._link.sync_due.set()
            records[any_id] = record
        return records

    @override
    async def retire(self, host: str) -> None:
        if problem := self._link.problem:
            raise Unavailable(f"No host can be retired, because {problem}: try again when it is back.")
        if host == self.name or (host in self._roster.heartbeats and not self._roster.silence(host)):
            raise Refused(f"{host} still answers: stop its daemon, and retire it from another host ten seconds later.")
        try:
            if not await self._store.retire(host):
                raise Refused(f"There is no host {host}: `gpuq status` lists the hosts.")
        except RedisError, OSError:
            raise Unavailable(f"The shared Redis did not answer, so {host} may not be retired: try again.") from None

    def _on_eligibility_change(self) -> None:
        self._eligibility_changed = True
        self._link.sync_due.set()

    async def _run(self, here: ThisHost) -> None:
        link = self._link
        while True:
            link.sync_due.clear()
            try:
                if link.problem:
                    await self._join()
                else:
                    # These come first, so that a free card does not wait for the rest of the round.
                    await self._quotas.claim_wanted(here.step)
                    if await self._queue.take_one(self._shared_starts, here.step):
                        link.sync_due.set()
                await self._round(here)
                link.problem = None
            except Exception as error:  # whatever the others have stored, this host's own queue must go on
                link.note_failure(error)
                self._queue.clear()
                self._quotas.reset()
            self._first_round_over.set()
            await asyncio.sleep(HEARTBEAT_EVERY_S if link.problem else ROUND_GAP_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(link.sync_due.wait(), self._heartbeat_due_at - time.monotonic())

    async def _join(self) -> None:
        await self._link.join(self._state.last_id)
        # Redis may have lost what it was told, and an ending may have expired while this host was cut off.
        self._stubs.asked.clear()
        self._stale_counts, self._heartbeat_due_at = await self._store.users_with_cards(), 0

    async def _round(self, here: ThisHost) -> None:
        if due := time.monotonic() >= self._heartbeat_due_at:
            self._heartbeat_due_at = time.monotonic() + HEARTBEAT_EVERY_S
            self._queue.deferred.clear()
        await self._queue.post()
        shared = await self._link.poll(self._state.last_id)
        self._state.last_id = max(self._state.last_id, shared.last_id)
        self._wanted = shared.wanted
        for run_stats in shared.past_runs:
            self._estimator.learn(run_stats)
        # This comes before `_announce`, which would report a job that is taken and not yet stored as lost.
        await self._queue.recover(shared.taken)
        await self._queue.refresh(shared.version)
        if due or self._eligibility_changed:
            self._eligibility_changed = False
            self._queue.offer(self._queue.forwarded_jobs)
        await self._stubs.update()
        await self._announce()
        if due:
            await self._exchange_heartbeats(await self._heartbeat(here))
            await self._clean_up()

    async def _announce(self) -> None:
        results, runs = await self._stubs.endings(self._wanted), len(self._runs_to_share)
        # Other hosts act on an ending, so it must be on disk here first.
        if (results or runs) and await self._journal.synced(HEARTBEAT_EVERY_S):
            await self._store.announce(results, self._runs_to_share[:runs][-KEPT_PAST_RUNS:])
            del self._runs_to_share[:runs]

    async def _heartbeat(self, here: ThisHost) -> Heartbeat:
        status = await here.ask(ANYONE, Look(everyone=True), Status)
        snapshot, counters = here.snapshot(), self._job_table.counters
        first, objections = list(islice(self._queue.forwarded_jobs, EXPLAINED_JOBS)), self._queue.objections
        reasons = {job_id: objections[job_id] for job_id in first if job_id in objections}
        explanations = explain(finished_round(snapshot, time.time()), first, False) if first else {}
        reasons |= {job_id: why.reason for job_id, why in explanations.items()}
        return Heartbeat(
            at=self._roster.now,
            status=status,
            counts={user: counters.totals(user) for user in {user for user, _ in +counters.states}},
            standings=standings(replace(snapshot, recent=self._state.recent_use)),  # of this host alone
            cards=self._quotas.in_use(),
            ram_mib=self._monitor.total_ram_mib,
            reasons=reasons,
        )

    async def _exchange_heartbeats(self, own: Heartbeat) -> None:
        cards = dict.fromkeys(self._stale_counts, 0) | self._quotas.release_unused()
        self._roster.update(await self._store.exchange_heartbeats(own, cards))
        self._stale_counts = []

    async def _clean_up(self) -> None:
        self._eligibility.forget_old()
        if forgotten := list(self._forgotten):
            await self._store.forget(forgotten)
            del self._forgotten[: len(forgotten)]
        # Environments pass through the shared Redis, and stay in its file until a rewrite.
        every_s = min(REWRITE_EVERY_S, self._configuration.settings.history.keep_environments_s)
        if time.monotonic() - self._rewritten_at > every_s:
            self._rewritten_at = time.monotonic()
            with suppress(RedisError):  # another host has started a rewrite, or the server forbids the command
                await self._store.redis.bgrewriteaof()
