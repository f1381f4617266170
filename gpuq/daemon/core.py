"""The daemon's parts, and the events that join them."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING

from redis import RedisError

from gpuq.caps import preload
from gpuq.daemon.accounting import Accounting
from gpuq.daemon.attempts import AttemptEvents, Attempts
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.inspection import Inspector
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.pool import Pool
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.scheduler import Scheduler
from gpuq.daemon.state import DaemonState
from gpuq.errors import Unavailable
from gpuq.execution.attempt_files import AttemptFiles
from gpuq.home import Home
from gpuq.models.settings import Settings
from gpuq.scheduler.estimator import Estimator, RunStats
from gpuq.store.attempt_queue import connect
from gpuq.store.records import Store
from gpuq.store.samples import SampleFiles
from gpuq.store.server import RedisServer
from gpuq.units import MIB

if TYPE_CHECKING:
    from gpuq.cluster.exchange import Exchange

TICK_S = 1
UPKEEP_EVERY_S = 60
REPAIR_SHOWN_S = 86400

log = logging.getLogger(__name__)


def _build_preload(home: Home) -> str | None:
    try:
        return preload.build(home.folder)
    except Unavailable as error:
        log.warning("A script that overwrites PYTHONPATH will run with no cap. %s", error)
        return None


class Daemon:
    def __init__(self, home: Home) -> None:
        self.home = home
        self.configuration = Configuration(home.config)
        self.stop_asked = asyncio.Event()
        self.closed = False  # so that no more workers are started
        self.watchers: dict[int, set[asyncio.Event]] = defaultdict(set)
        self._repair: tuple[float, str] | None = None

        connection = connect(home)
        self.journal = Journal(Store(connection), RedisServer(home, connection), self._on_redis_restart)
        repair = self.journal.server.ensure()
        saved = self.journal.store.load()
        self.estimator = estimator = Estimator()
        for run_stats in saved.past_runs:
            estimator.learn(run_stats)
        self.job_table = JobTable(self.journal, saved, self._on_change)
        self.state = DaemonState(home, self.journal, saved.saved_state, has_jobs=bool(self.job_table.jobs))
        self.accounting = Accounting(self.journal, self.configuration)
        self.samples = SampleFiles(home.samples)
        files = AttemptFiles(home.attempts)
        events = AttemptEvents(self._on_end, lambda: self.monitor.wake(), lambda: self.pool.doubt_idle())
        self.attempts = Attempts(
            files, self.job_table, self.journal, self.configuration, estimator, _build_preload(home), events
        )
        inspector = Inspector(self.attempts, self.configuration, self.samples)
        self.monitor: Monitor = Monitor(
            self.attempts, self.job_table, self.state, self.configuration, inspector, self._on_sample
        )
        self.scheduler = Scheduler(
            home,
            self.configuration,
            self.journal,
            self.state,
            self.job_table,
            self.attempts,
            self.monitor,
            estimator,
            self._after_step,
        )
        self.pool: Pool = Pool(home, self.scheduler.wake, lambda name: self.journal.changes.gone_workers.append(name))

        self.exchange: Exchange | None = None
        if self.settings.hosts.redis:
            from gpuq.cluster import exchange

            self.exchange = exchange.Exchange(self, saved.past_runs)

        self.journal.changes.gone_workers += saved.workers
        self.attempts.adopt(saved.saved_state.last_id)
        self.state.save()
        if repair:
            lost = range(saved.saved_state.last_id + 1, self.state.last_id + 1)
            jobs = f"; of jobs {lost[0]} to {lost[-1]}, only those that had started are left" if lost else ""
            self._report_repair(repair + jobs)

    @property
    def settings(self) -> Settings:
        return self.configuration.settings

    @property
    def repair_notice(self) -> str | None:
        return self._repair[1] if self._repair and time.time() - self._repair[0] < REPAIR_SHOWN_S else None

    def _report_repair(self, report: str) -> None:
        log.error("%s.", report)
        self._repair = time.time(), f"{report}."

    def _on_redis_restart(self, repair: str | None) -> None:
        if repair:
            self._report_repair(f"{repair}; jobs that run or wait were stored again")
            self.job_table.store_again()
            self.state.save()
        self.pool.replace_idle()
        self.scheduler.wake()

    def _on_change(self, any_id: int) -> None:
        self.scheduler.wake()
        for watcher in self.watchers.get(any_id, ()):
            watcher.set()

    def _on_end(self, run: RunningAttempt, run_stats: RunStats | None) -> None:
        if run_stats and self.exchange:
            self.exchange.share(run_stats)
        self.monitor.vacate(run)
        self.accounting.note_attempt(run.job)

    def _on_sample(self) -> None:
        self.accounting.note_sample(self.monitor.attribution, self.attempts.all)
        self.scheduler.wake()

    def _after_step(self) -> None:
        if self.closed:
            return
        self.monitor.keep_up()
        if self.exchange:
            self.exchange.notice_changes()
        if not self.journal.problem:
            self.pool.provide(len(self.attempts.by_job))

    async def tick(self) -> None:
        """For what sends no event: a worker of an earlier daemon, an edited setting, the death of Redis."""
        while self.home.socket.exists():
            self.configuration.refresh()
            self.journal.check()
            if self.job_table.jobs:
                self.scheduler.wake()
            if not self.attempts.offers_open:
                self.pool.trim(len(self.attempts.by_job))
            await asyncio.sleep(TICK_S)
        log.warning("%s was removed, so the daemon stops.", self.home.socket)
        self.stop_asked.set()

    async def clean_up(self) -> None:
        while True:
            with suppress(RedisError, OSError):  # the journal reports these
                await self._forget_old()
            history = self.settings.history
            await asyncio.sleep(min(UPKEEP_EVERY_S, history.keep_s, history.keep_environments_s))
            if self.state.recent_use.use:
                self.state.save()

    async def _forget_old(self) -> None:
        history, now = self.settings.history, time.time()
        while jobs := await self.journal.between_commits(
            lambda store: store.prune(now - history.keep_s, history.keep_jobs, history.keep_mib * MIB)
        ):
            for job in jobs:
                self.samples.remove(job.id)
                if self.exchange:
                    self.exchange.forget(job)
                self.job_table.recent_jobs.pop(job.id, None)
                self.job_table.recent_sweeps.pop(job.sweep or 0, None)
        await self.accounting.forget_old(now - history.keep_s)
        for unused in self.journal.environments.keys() - self.job_table.counters.environments.keys():
            del self.journal.environments[unused]
        before = now - history.keep_environments_s
        await self.journal.between_commits(
            lambda store: store.erase_environments(before, self.job_table.counters.environments)
        )
        self.journal.server.remove_backups(before)
