"""This host's standing in the lab: joins the shared Redis, and keeps in step with it."""

import asyncio
import logging
import os
import re
import secrets
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from redis import RedisError
from redis import TimeoutError as RedisTimeout

from gpuq.cluster.eligibility import Eligibility
from gpuq.cluster.heartbeats import Heartbeats
from gpuq.cluster.outbox import Outbox
from gpuq.cluster.relay import Relay
from gpuq.cluster.roster import Roster
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.cluster.stubs import Stubs
from gpuq.daemon import directory
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.admit import HERE
from gpuq.errors import GpuqError, Refused, Unavailable
from gpuq.models.job import ANY_HOST, Job
from gpuq.models.request import Account, Resources
from gpuq.scheduler.estimator import RunStats
from gpuq.store.records import KEPT_PAST_RUNS
from gpuq.store.shared import News, SharedStore
from gpuq.store.shared_connection import connect_shared

HEARTBEAT_EVERY_S = 1
ROUND_GAP_S = 0.01
REWRITE_EVERY_S = 86400
SILENT = "the shared Redis does not answer"
LOST_WRITES = "it has lost its latest writes"

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, daemon: Daemon, past_runs: Sequence[RunStats]) -> None:
        self._daemon, self.name = daemon, _own_name(daemon)
        self._woken, self._tried, moving = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self.store = SharedStore(connect_shared(daemon.settings.hosts), self.name)
        self.roster = Roster()
        self._eligibility = Eligibility(self._on_finding)
        self.outbox = Outbox(daemon, self.store, moving, self.wake)
        self.queue = SharedQueue(daemon, self.store, moving, self._eligibility)
        self.stubs = Stubs(daemon, self.store, self.roster, self.queue)
        self.relay = Relay(self.store, self.roster, self.wake)
        self._heartbeats = Heartbeats(daemon, self.store, self.roster, self.queue)
        self.problem: str | None = "the shared Redis has not answered yet"
        self._token = _own_token(daemon.home.private / "host-token")
        self._joined_file = daemon.home.private / "joined"
        self._past_runs = [] if self._joined_file.exists() else list(past_runs)
        self._forgotten: list[int] = []
        self._wanted: Sequence[int] = ()
        self._findings_changed = False
        self._heartbeat_due_at, self._rewritten_at = 0.0, time.monotonic()
        # Jobs can start before the first round, when any quota may be used up on the other hosts.
        daemon.scheduler.cards_elsewhere = {job.account.name: sys.maxsize for job in daemon.job_table.jobs.values()}

    def wake(self) -> None:
        self._woken.set()

    def share(self, run_stats: RunStats) -> None:
        self._past_runs.append(run_stats)

    def notice_changes(self) -> None:
        """After each step of the scheduler."""
        job_table = self._daemon.job_table
        ended = any(not job_table.is_open(any_id) for any_id in self._wanted)
        if job_table.leaving or self._daemon.scheduler.shared_starts or self._past_runs or ended or self.stubs.are_new:
            self.wake()

    def forget(self, job: Job) -> None:
        """It has left the history."""
        if job.route and job.route.number and job.route.origin == self.name:
            self._forgotten.append(job.id)

    def _on_finding(self) -> None:
        self._findings_changed = True
        self.wake()

    async def started(self) -> None:
        await self._tried.wait()

    async def run(self) -> None:
        scheduler = self._daemon.scheduler
        while True:
            self._woken.clear()
            try:
                await (self._join() if self.problem else self._take())
                await self._round()
            except Exception as error:  # whatever the others have stored, this host's own queue must go on
                self._lose_touch(error)
            scheduler.use_elsewhere, scheduler.cards_elsewhere = self.roster.standings, self.roster.cards
            self._tried.set()
            await asyncio.sleep(HEARTBEAT_EVERY_S if self.problem else ROUND_GAP_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat_due_at - time.monotonic()):
                    await self._woken.wait()

    def _lose_touch(self, error: Exception) -> None:
        foreseen = isinstance(error, RedisError | OSError | GpuqError)
        cause = str(error).removesuffix(".") if foreseen else f"see {self._daemon.home.daemon_log}"
        problem = SILENT if isinstance(error, TimeoutError | RedisTimeout) else _unusable(cause)
        if problem != self.problem:
            log.warning("Cut off: %s.", problem, exc_info=not foreseen)
        self.problem = problem
        self.queue.clear()

    async def _join(self) -> None:
        await self.store.join(self._token, self._daemon.state.last_id, not self._joined_file.exists())
        self._joined_file.touch()
        self.stubs.ask_again()
        self._heartbeats.tell_all_again()
        self._heartbeat_due_at = 0

    async def _take(self) -> None:
        """Also ahead of a round, so that a card which has come free does not wait for the rest of it."""
        if await self.queue.take_one(self._daemon.scheduler.shared_starts):
            self.wake()

    async def _round(self) -> None:
        if due := time.monotonic() >= self._heartbeat_due_at:
            self._heartbeat_due_at = time.monotonic() + HEARTBEAT_EVERY_S
            self.outbox.reconsider_tail()
        await self.outbox.post()
        news = await self._read_news()
        # Before any ending is told, or a job that is taken and not yet stored would be told as lost.
        await self.queue.recover(news.taken)
        await self.queue.refresh(news.version)
        if due or self._findings_changed:
            self._findings_changed = False
            self.queue.offer(self.queue.forwarded_jobs)
        await self.stubs.follow()
        await self._announce(news.wanted)
        if due:
            await self._heartbeats.swap()
            await self._tidy()
        self.problem = None

    async def _read_news(self) -> News:
        daemon, last_id = self._daemon, self._daemon.state.last_id
        news = await self.store.news()
        # A closed connection is reopened without an error, so this may be the only sign of a restart.
        if news.token != self._token or news.last_id < last_id:
            raise Unavailable(LOST_WRITES)
        daemon.state.last_id = max(daemon.state.last_id, news.last_id)
        self.roster.set_clock(news.now)
        self.roster.retired, self._wanted = news.retired, news.wanted
        for run_stats in news.past_runs:
            daemon.estimator.learn(run_stats)
        return news

    async def _announce(self, wanted: Sequence[int]) -> None:
        results, told = await self.stubs.endings(wanted), len(self._past_runs)
        # Others act on an ending, so a crash here must not take it back.
        if (results or told) and await self._daemon.journal.synced(HEARTBEAT_EVERY_S):
            await self.store.announce(results, self._past_runs[:told][-KEPT_PAST_RUNS:])
            del self._past_runs[:told]

    async def _tidy(self) -> None:
        self._eligibility.forget_old()
        if forgotten := list(self._forgotten):
            await self.store.forget(forgotten)
            del self._forgotten[: len(forgotten)]
        # Environments pass through the shared Redis, and stay in its file until a rewrite.
        every_s = min(REWRITE_EVERY_S, self._daemon.settings.history.keep_environments_s)
        if time.monotonic() - self._rewritten_at > every_s:
            self._rewritten_at = time.monotonic()
            with suppress(RedisError):  # another host's is under way, or the server keeps this to itself
                await self.store.redis.bgrewriteaof()

    async def draw_ids(self, number: int) -> int:
        if not (problem := self.problem):
            problem = SILENT
            with suppress(RedisError, OSError):
                if first := await self.store.draw_ids(number, self._daemon.state.last_id):
                    return first
                problem = _unusable(LOST_WRITES)
            self.wake()
        raise Unavailable(f"Nothing was submitted, because {problem}: try again when it is back.")

    def refusal(self, account: Account, resources: Resources, here: str | None) -> str | None:
        """Why no host that the request allows could ever run it. `here` is this host's own objection."""
        others = self.roster.heartbeats
        if resources.host != ANY_HOST and resources.host not in others:
            if self.problem:
                raise Unavailable(f"{resources.host} cannot be found, because {self.problem}: try again later.")
            return f"There is no host {resources.host}: choose among {', '.join([self.name, *others])}, or any."
        if resources.host != ANY_HOST and not directory.users.get(account.uid):
            return f"No name was found for uid {account.uid}, and {resources.host} needs one: use --host here."
        causes = [here] * (resources.host == ANY_HOST)
        causes += self.roster.refusals(account, resources, self._daemon.settings.scheduling)
        return causes[0] if all(causes) else None

    def why(self, job: Job, here: str | None) -> str:
        """Why no host has taken it. `here` is the policy's reason on this one."""
        if self.problem:
            return "waits for the shared Redis"
        return self.roster.why_untaken(job, {self.name: here or self.queue.objections.get(job.id)})

    async def retire(self, host: str) -> None:
        """Gives up a host that will not return."""
        if self.problem:
            raise Unavailable(f"No host can be retired, because {self.problem}: try again when it is back.")
        if host == self.name or (host in self.roster.heartbeats and not self.roster.silence(host)):
            raise Refused(f"{host} still answers: stop its daemon, and retire it from another host ten seconds later.")
        try:
            if not await self.store.retire(host):
                raise Refused(f"There is no host {host}: `gpuq status` lists the hosts.")
        except RedisError, OSError:
            raise Unavailable(f"The shared Redis did not answer, so {host} may not be retired: try again.") from None


def _unusable(cause: str) -> str:
    return f"the shared Redis cannot be used ({cause})"


def _own_token(path: Path) -> str:
    """Tells this machine from another of its name, so a power cut must not lose it."""
    with path.open("a+") as file:
        file.seek(0)
        if not (token := file.read()):
            file.write(token := secrets.token_hex(16))
            file.flush()
            os.fsync(file.fileno())
    return token


def _own_name(daemon: Daemon) -> str:
    name = (daemon.settings.hosts.name or os.uname().nodename.partition(".")[0]).lower()
    if not daemon.home.is_lab:
        raise Refused("hosts.redis is for a lab daemon, which root runs: start it with --lab, or remove the key.")
    if name in (ANY_HOST, HERE) or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
        raise Refused(f"{name!r} cannot name a host: set hosts.name to a word such as gpu2.")
    return name
