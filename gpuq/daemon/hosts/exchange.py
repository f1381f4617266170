"""This host's standing in the lab: joins the shared Redis, and keeps in step with it."""

import asyncio
import logging
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from redis import RedisError

from gpuq.daemon.caller import ANYONE
from gpuq.daemon.core import Daemon
from gpuq.daemon.hosts.eligibility import Eligibility
from gpuq.daemon.hosts.relay import Relay
from gpuq.daemon.hosts.roster import Roster
from gpuq.daemon.hosts.shared_queue import SharedQueue
from gpuq.daemon.hosts.stubs import Stubs
from gpuq.daemon.policy_inputs import group_names
from gpuq.daemon.requests import look
from gpuq.errors import Refused, Unavailable
from gpuq.policy.admission import refusal
from gpuq.policy.experience import Lesson
from gpuq.policy.explain import explain
from gpuq.policy.fairshare import standings
from gpuq.protocol import Look
from gpuq.records.hosts import Bulletin
from gpuq.records.job import ANY_HOST, Job
from gpuq.records.request import Account, Resources
from gpuq.store.records import KEPT_LESSONS
from gpuq.store.shared import SharedStore, connect_shared

BULLETIN_EVERY_S = 1
ROUND_GAP_S = 0.01
# Environments pass through the shared Redis, and stay in its file until a rewrite.
REWRITE_EVERY_S = 86400
EXPLAINED_JOBS = 40

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, daemon: Daemon, lessons: Sequence[Lesson]) -> None:
        settings = daemon.settings.hosts
        self.name = (settings.name or os.uname().nodename.partition(".")[0]).lower()
        if not daemon.home.is_lab:
            raise Refused("hosts.redis is for a lab daemon, which root runs: start it with --lab, or remove the key.")
        if self.name == ANY_HOST or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", self.name):
            raise Refused(f"{self.name!r} cannot name a host: set hosts.name to a word such as gpu2.")
        self._daemon = daemon
        self._woken = asyncio.Event()
        self.store = SharedStore(connect_shared(settings), self.name)
        self.roster = Roster()
        self._eligibility = Eligibility(self._on_finding)
        self.queue = SharedQueue(daemon, self.store, self.name, self._eligibility)
        self.stubs = Stubs(daemon, self.store, self.name)
        self.relay = Relay(self.store, self.name, self.roster, self.wake)
        self.problem: str | None = "the shared Redis has not answered yet"
        self._joined_file = daemon.home.private / "joined"
        self.lessons = [] if self._joined_file.exists() else list(lessons)
        self._forgotten: list[int] = []
        self._cards: dict[str, int] | None = None
        self._bulletin_at = 0.0
        self._rewritten_at = time.monotonic()
        self._findings_changed = False
        self._wanted: Sequence[int] = ()
        self._tried = asyncio.Event()
        daemon.runs.on_lesson = self.lessons.append

    def wake(self) -> None:
        self._woken.set()

    def notice_changes(self) -> None:
        """After each step of the scheduler."""
        book = self._daemon.book
        ended = any(not book.is_open(any_id) for any_id in self._wanted)
        if book.leaving or self._daemon.scheduler.shared_starts or self.lessons or ended or self.stubs.are_new:
            self.wake()

    def forget(self, job: Job) -> None:
        """It has left the history."""
        if job.trip and job.trip.number and job.trip.origin == self.name:
            self._forgotten.append(job.id)

    def _on_finding(self) -> None:
        self._findings_changed = True
        self.wake()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            try:
                if self.problem:
                    await self._join()
                await self._round()
            except (RedisError, OSError, Refused, Unavailable) as error:
                self._lose_touch(error)
                self._tried.set()
                await asyncio.sleep(BULLETIN_EVERY_S)
                continue
            self._tried.set()
            await asyncio.sleep(ROUND_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._bulletin_at + BULLETIN_EVERY_S - time.monotonic()):
                    await self._woken.wait()

    def _lose_touch(self, error: Exception) -> None:
        problem = f"the shared Redis cannot be used ({str(error).removesuffix('.') or 'no answer'})"
        if problem != self.problem:
            log.warning("%s.", problem.capitalize())
        self.problem = problem
        self.queue.clear()

    async def _join(self) -> None:
        token_file = self._daemon.home.private / "host-token"
        if not token_file.exists():
            token_file.write_text(secrets.token_hex(16))
        await self.store.redis.connection_pool.disconnect(inuse_connections=False)
        await self.store.join(token_file.read_text(), self._daemon.keeper.last_id, not self._joined_file.exists())
        self._joined_file.touch()
        self.stubs.ask_again()
        self._cards, self._bulletin_at = None, 0

    async def _round(self) -> None:
        daemon = self._daemon
        due = time.monotonic() - self._bulletin_at >= BULLETIN_EVERY_S
        if await self.queue.post():
            self.wake()
        last_id = daemon.keeper.last_id
        news = await self.store.news()
        if news.last_id < last_id:
            raise Unavailable("it has lost its latest writes")
        self.roster.set_clock(news.now)
        daemon.keeper.last_id = max(daemon.keeper.last_id, news.last_id)
        for host, lesson in news.lessons:
            if host != self.name:
                daemon.experience.learn(lesson)
        await self.queue.recover(news.taken)
        await self.queue.refresh(news.version)
        if due or self._findings_changed:
            self._findings_changed = False
            self.queue.offer(list(self.queue.parcels))
        await self.stubs.follow(self.queue.parcels)
        self._wanted = news.wanted
        await self._announce(news.wanted)
        if due:
            await self._swap_bulletins()
            await self._tidy()
        self.problem = None
        if await self.queue.take_one(daemon.scheduler.shared_starts):
            self.wake()

    async def _announce(self, wanted: Sequence[int]) -> None:
        results, lessons = await self.stubs.endings(wanted), self.lessons[-KEPT_LESSONS:]
        if results or lessons:
            told = len(self.lessons)
            # Others act on an ending, so a crash here must not take it back.
            if await self._daemon.journal.synced(BULLETIN_EVERY_S):
                await self.store.announce(results, lessons)
                del self.lessons[:told]

    async def _swap_bulletins(self) -> None:
        daemon = self._daemon
        self._bulletin_at = time.monotonic()
        status = await look.status(daemon, ANYONE, Look())
        snapshot, tally = daemon.scheduler.snapshot(alone=True), daemon.book.tally
        cards = Counter(user for user, _ in {(job.user, gpu) for job in snapshot.running for gpu in job.gpus})
        first = list(islice(self.queue.parcels, EXPLAINED_JOBS))
        explained = explain(daemon.scheduler.snapshot(), time.time(), filter(daemon.book.backlog.get, first), False)
        reasons = {job_id: self.queue.objections[job_id] for job_id in first if job_id in self.queue.objections}
        bulletin = Bulletin(
            at=self.roster.now,
            status=status,
            counts={user: tally.totals(user) for user in {user for user, _ in +tally.states}},
            standings=standings(snapshot),
            cards=cards,
            ram_mib=daemon.monitor.total_ram_mib,
            reasons=reasons | {job_id: explanation.reason for job_id, explanation in explained.items()},
        )
        users = {*cards, *(self._cards or ())}
        if self._cards is None:
            users |= daemon.keeper.recent_use.use.keys()
        changed = self.queue.quota_users | {user for user in users if cards[user] != (self._cards or {}).get(user)}
        self.roster.update(await self.store.swap_bulletins(bulletin, changed))
        self._cards = dict(cards)
        daemon.scheduler.use_elsewhere, daemon.scheduler.cards_elsewhere = self.roster.standings, self.roster.cards
        self.queue.quota_users.clear()

    async def _tidy(self) -> None:
        self._eligibility.forget_old()
        if forgotten := list(self._forgotten):
            await self.store.forget(forgotten)
            del self._forgotten[: len(forgotten)]
        if time.monotonic() - self._rewritten_at > REWRITE_EVERY_S:
            self._rewritten_at = time.monotonic()
            with suppress(RedisError):  # another host's is under way
                await self.store.redis.bgrewriteaof()

    async def started(self) -> None:
        await self._tried.wait()

    async def draw_ids(self, number: int) -> int:
        if not self.problem:
            try:
                return await self.store.draw_ids(number)
            except (RedisError, OSError) as error:
                self._lose_touch(error)
        raise Unavailable(f"Nothing was submitted, because {self.problem}: try again when it is back.")

    def refusal(self, account: Account, resources: Resources, here: str | None) -> str | None:
        """Why no host that the request allows could ever run it. `here` is this host's own objection."""
        others = self.roster.bulletins
        if resources.host != ANY_HOST and resources.host not in others:
            return f"There is no host {resources.host}: choose among {', '.join([self.name, *others])}, or any."
        rules = self._daemon.settings.scheduling
        causes = [
            refusal(resources, account.name, group_names(account), self.roster.cards_of(host), rules, bulletin.ram_mib)
            for host, bulletin in others.items()
            if resources.host in (ANY_HOST, host)
        ]
        if resources.host == ANY_HOST:
            causes.insert(0, here)
        return causes[0] if causes and all(causes) else None

    def why(self, job: Job, here: str | None) -> str:
        """Why no host has taken it. `here` is the policy's reason on this one."""
        if self.problem:
            return "waits for the shared Redis"
        reasons = {self.name: here or self.queue.objections.get(job.id)}
        for host, bulletin in self.roster.bulletins.items():
            reasons[host] = self.roster.silence(host) or bulletin.reasons.get(job.id)
        by_reason: dict[str, list[str]] = {}
        for host, reason in reasons.items():
            if reason and job.resources.host in (ANY_HOST, host):
                by_reason.setdefault(reason, []).append(host)
        told = "; ".join(f"{', '.join(hosts)}: {reason}" for reason, hosts in by_reason.items())
        return told or f"waits for {'any host' if job.resources.host == ANY_HOST else job.resources.host}"
