"""The daemon's parts, and the events that join them."""

import asyncio
import logging
import signal
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from redis import RedisError

from gpuq import protocol
from gpuq.caps import preload
from gpuq.daemon import directory
from gpuq.daemon.accounting import Accounting
from gpuq.daemon.attempts import AttemptEvents, Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster, LocalQueue, Parts, ThisHost
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.inspection import Inspector
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.lookup import Lookup
from gpuq.daemon.lost_jobs import notify_without_worker
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.names import Names
from gpuq.daemon.pauses import Pauses
from gpuq.daemon.pool import Pool
from gpuq.daemon.requests.admit import Admission
from gpuq.daemon.requests.adopt import Adoptions
from gpuq.daemon.requests.arrays import Arrays
from gpuq.daemon.requests.attach import Attachments
from gpuq.daemon.requests.book import Bookings
from gpuq.daemon.requests.change import JobChanges
from gpuq.daemon.requests.operate import Operations
from gpuq.daemon.requests.pause import HandPauses
from gpuq.daemon.requests.queries import Queries, Watchers
from gpuq.daemon.requests.requeue import Requeues
from gpuq.daemon.requests.search import Searches
from gpuq.daemon.requests.status import StatusQueries
from gpuq.daemon.requests.submit import Submissions
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.scheduler import Scheduler
from gpuq.daemon.server import Server
from gpuq.daemon.state import DaemonState
from gpuq.daemon.views import Viewer
from gpuq.errors import Unavailable
from gpuq.execution.attempt_files import AttemptFiles
from gpuq.home import Home
from gpuq.models.arrays import GroupArray
from gpuq.models.base import Record
from gpuq.models.bookings import Book, CancelBooking, ListBookings
from gpuq.scheduler.estimator import Estimator, RunStats
from gpuq.store.attempt_queue import connect
from gpuq.store.records import Store
from gpuq.store.samples import SampleFiles
from gpuq.store.server import RedisServer
from gpuq.units import MIB

TICK_S = 1
UPKEEP_EVERY_S = 60
FLUSH_S = 5
# Even an idle daemon saves its state this often, so that its clock is recent after a power cut.
SAVE_EVERY_S = 3600

log = logging.getLogger(__name__)


def _build_preload(home: Home) -> str | None:
    try:
        return preload.build(home.folder)
    except Unavailable as error:
        log.warning("A script that overwrites PYTHONPATH will run with no cap. %s", error)
        return None


class Daemon:
    """Builds the parts, and passes events between them. No part is given the `Daemon` itself."""

    def __init__(self, home: Home, make_cluster: Callable[[LocalQueue], Cluster]) -> None:
        self.home, self.names = home, Names(home)
        self.configuration = configuration = Configuration(home.config)
        self.stop_asked = asyncio.Event()
        self.closed = False  # once set, no more workers are started
        self.watchers: Watchers = defaultdict(dict)

        connection = connect(home)
        store = Store(connection, home.search_index)
        self.journal = journal = Journal(store, RedisServer(home, connection), self._on_redis_restart)
        repair = journal.server.ensure()
        saved = journal.store.load()
        estimator, past_runs = Estimator(), saved.past_runs
        for run_stats in past_runs:
            estimator.learn(run_stats)
        self.job_table = job_table = JobTable(journal, saved, self._on_change)
        self.state = state = DaemonState(home, journal, saved.saved_state, has_jobs=bool(saved.jobs))
        self.accounting = Accounting(journal, configuration)
        self.samples = SampleFiles(home.samples)
        files = AttemptFiles(home.attempts)
        events = AttemptEvents(self._on_end, lambda: self.monitor.wake(), lambda: self.pool.doubt_idle())
        self.attempts = attempts = Attempts(
            files, job_table, journal, configuration, estimator, _build_preload(home), events, home.pauses
        )
        inspector = Inspector(attempts, configuration, self.samples)
        self.monitor: Monitor = Monitor(attempts, job_table, state, configuration, inspector, self._on_sample)
        self.pauses = Pauses(home.pauses, attempts, self.monitor, configuration)
        local = LocalQueue(home, configuration, journal, state, job_table, attempts, self.monitor, estimator, past_runs)
        self.cluster = make_cluster(local)
        self.scheduler = Scheduler(local, self.cluster, self.pauses, self._after_step)
        self.viewer_for = partial(Viewer, configuration, job_table, attempts, self.scheduler, self.cluster)
        self.handlers = self._make_handlers()
        self.pool: Pool = Pool(home, self.scheduler.wake, lambda name: journal.changes.gone_workers.append(name))

        attempts.recover(saved.saved_state.last_id)
        self._earlier_workers = {run.claim.worker for run in attempts.all if run.claim.worker}
        self.pauses.recover()
        state.save()
        if repair:
            lost = range(saved.saved_state.last_id + 1, state.last_id + 1)
            jobs = f"; of jobs {lost[0]} to {lost[-1]}, only those that had started are left" if lost else ""
            state.report_repair(repair + jobs)

    def _make_handlers(self) -> dict[type[Record], Callable[[Caller, Any], Awaitable[Record] | Parts]]:
        journal, state, job_table, attempts = self.journal, self.state, self.job_table, self.attempts
        monitor, scheduler, cluster, viewer_for = self.monitor, self.scheduler, self.cluster, self.viewer_for
        lookup = Lookup(journal, state, job_table)
        admission = Admission(self.home, self.configuration, job_table, monitor, scheduler, cluster)
        changes = JobChanges(job_table, lookup, attempts, admission)
        submissions = Submissions(journal, state, job_table, lookup, scheduler, cluster, admission, changes, viewer_for)
        status = StatusQueries(
            self.configuration, state, job_table, attempts, monitor, cluster, viewer_for, self.watchers
        )
        queries = Queries(journal, state, lookup, attempts, self.accounting, self.samples, viewer_for, self.watchers)
        attachments = Attachments(job_table, lookup, attempts, scheduler, viewer_for)
        bookings = Bookings(self.configuration, state, job_table, monitor, scheduler, cluster)
        operations = Operations(state, job_table, attempts, monitor, cluster, self.stop_asked)
        searches = Searches(journal, lookup, viewer_for)
        hand_pauses = HandPauses(lookup, attempts, self.pauses, changes)
        return {
            protocol.Check: admission.check,
            protocol.Submit: submissions.submit,
            protocol.Rerun: submissions.rerun,
            protocol.Cancel: changes.cancel,
            protocol.Hold: changes.hold,
            protocol.Requeue: Requeues(job_table, attempts, changes).requeue,
            protocol.Pause: hand_pauses.pause,
            protocol.Release: hand_pauses.release,
            protocol.Edit: changes.edit,
            protocol.Look: status.status,
            protocol.ListWaiting: status.list_waiting,
            protocol.Search: searches.search,
            GroupArray: Arrays(searches).group,
            protocol.Show: queries.show,
            protocol.Wait: queries.wait,
            protocol.ListMembers: queries.list_members,
            protocol.ReadSamples: queries.read_samples,
            protocol.ReadReport: queries.read_report,
            protocol.ReadTotals: queries.read_totals,
            protocol.ReadIntervals: queries.read_intervals,
            protocol.ReadGpuSamples: queries.read_gpu_samples,
            protocol.Attach: attachments.attach,
            protocol.Detach: attachments.detach,
            Book: bookings.book,
            ListBookings: bookings.list_all,
            CancelBooking: bookings.cancel,
            protocol.Adopt: Adoptions(job_table, attempts, monitor, scheduler, submissions).adopt,
            protocol.Drain: operations.drain,
            protocol.Resume: operations.resume,
            protocol.Retire: operations.retire,
            protocol.Shutdown: operations.shut_down,
        }

    async def _answer(self, caller: Caller, request: Record) -> Parts:
        answer = self.handlers[type(request)](caller, request)
        if isinstance(answer, AsyncGenerator):
            async with aclosing(answer):
                async for part in answer:
                    yield part
        else:
            yield await answer

    async def run(self, on_ready: Callable[[], None]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.stop_asked.set)
        self.pool.provide(0)
        async with asyncio.TaskGroup() as group:
            group.create_task(self.journal.run())
            # Groups must be known before the first sample lets a job start, or it could pass its group's quota.
            await directory.learn(*self.job_table.accounts)
            self.names.update_jobs(self.job_table, self.attempts, self.cluster.name)
            group.create_task(self.monitor.run())
            await self.monitor.next_sample(FLUSH_S)
            here = ThisHost(self._answer, self.viewer_for, self.scheduler.step, self.scheduler.snapshot)
            server = Server(self.home, self.configuration, self.handlers, await self.cluster.start(here, group))
            await server.open()
            group.create_task(self._tick())
            group.create_task(self._clean_up())
            log.info("Serving %s.", self.home.folder)
            on_ready()
            await self.stop_asked.wait()
            await self._wind_down(server)
            group.cancel()
        self.journal.server.stop()
        log.info("Stopped.")

    async def _wind_down(self, server: Server) -> None:
        """Running jobs need nothing that is stopped here."""
        self.scheduler.stopping = True
        await server.close()
        deadline = time.monotonic() + FLUSH_S
        # A job that was reported as started must really start.
        while self.attempts.offers_open and self.home.attempts.exists() and time.monotonic() < deadline:
            self.attempts.read_claims()
            await asyncio.sleep(0.01)
        self.closed = True
        self.pool.close()
        self.state.save()
        self.accounting.save()
        if self.home.redis.exists():
            await self.journal.synced(FLUSH_S)
        self.scheduler.close()
        self.names.save()

    def _on_redis_restart(self, repair: str | None) -> None:
        if repair:
            self.state.report_repair(f"{repair}; jobs that run or wait were stored again")
            self.job_table.store_again()
            self.state.save()
        self.pool.replace_idle()
        self.scheduler.wake()

    def _on_change(self, any_id: int) -> None:
        self.scheduler.wake()
        for watcher in self.watchers.get(any_id, ()):
            watcher.set()

    def _on_end(self, run: RunningAttempt, run_stats: RunStats | None) -> None:
        if run_stats:
            self.cluster.share(run_stats)
        self.monitor.vacate(run)
        self.pauses.on_end(run)
        self.accounting.note_attempt(run.timed_job)
        notify_without_worker(run, self.journal)

    def _on_sample(self) -> None:
        self.pauses.on_sample()
        self.accounting.note_sample(self.monitor.attribution, self.attempts.all, self.state.steady_time())
        self.scheduler.wake()

    def _after_step(self) -> None:
        if self.closed:
            return
        self.monitor.keep_up()
        if not self.journal.problem:
            self.pool.provide(self._jobs_for_pool())

    def _jobs_for_pool(self) -> int:
        """A job that an earlier daemon's worker runs needs none of this one's."""
        return sum(run.claim.worker not in self._earlier_workers for run in self.attempts.all)

    async def _tick(self) -> None:
        """Polls for what sends no event: a worker of an earlier daemon, an edited setting, the death of Redis."""
        while self.home.socket.exists():
            self.configuration.refresh()
            self.journal.check()
            self.pauses.renew()
            self.names.update_jobs(self.job_table, self.attempts, self.cluster.name)
            self.names.save()
            if self.job_table.jobs:
                self.scheduler.wake()
            if not self.attempts.offers_open:
                self.pool.trim(self._jobs_for_pool())
            await asyncio.sleep(TICK_S)
        log.warning("%s was removed, so the daemon stops.", self.home.socket)
        self.stop_asked.set()

    async def _clean_up(self) -> None:
        saved_at = time.monotonic()
        while True:
            with suppress(RedisError, OSError):  # the journal reports these
                await self._forget_old()
            self.journal.store.refresh_index()
            history = self.configuration.settings.history
            await asyncio.sleep(min(UPKEEP_EVERY_S, history.keep_s, history.keep_environments_s))
            if self.state.recent_use.use or time.monotonic() - saved_at > SAVE_EVERY_S:
                saved_at = time.monotonic()
                self.state.save()

    async def _forget_old(self) -> None:
        history, steady, wall = self.configuration.settings.history, self.state.steady_time(), time.time()
        now = min(steady, wall)
        if abs(steady - wall) < 1:
            await self.journal.between_commits(lambda store: store.correct_future_dates(now))
        while jobs := await self.journal.between_commits(
            lambda store: store.prune(now - history.keep_s, history.keep_jobs, history.keep_mib * MIB)
        ):
            for job in jobs:
                self.samples.remove(job.id)
                self.cluster.forget(job)
                self.job_table.recent_jobs.pop(job.id, None)
                self.job_table.recent_sweeps.pop(job.sweep or 0, None)
        await self.accounting.forget_old(now - history.keep_s, now)
        for unused in self.journal.environments.keys() - self.job_table.counters.environments.keys():
            del self.journal.environments[unused]
        before = now - history.keep_environments_s
        await self.journal.between_commits(
            lambda store: store.erase_environments(before, self.job_table.counters.environments)
        )
        self.journal.server.remove_backups(before)
