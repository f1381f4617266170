"""The step that every event leads to: settle what has ended, then start what the policy picks."""

import asyncio
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import psutil

from gpuq.daemon.allowances import Allowances
from gpuq.daemon.cluster import Cluster, LocalQueue
from gpuq.daemon.pauses import Pauses
from gpuq.daemon.state import uptime_s
from gpuq.host.attribution import with_neighbours
from gpuq.host.neighbours import Neighbours, Reservation
from gpuq.scheduler.fairshare import advanced
from gpuq.scheduler.plan import plan
from gpuq.scheduler.snapshot import Booking, Card, Plan, RunningJob, Snapshot, Start
from gpuq.store.records import WHOLE_MACHINE
from gpuq.units import MIB

# Queues on one machine take turns by a lock that anyone can hold for ever, so the wait for it is limited.
TURN_PATIENCE_S = 0.1
TURN_RETRY_S = 0.002

log = logging.getLogger(__name__)


def _is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


class Scheduler:
    def __init__(self, local: LocalQueue, cluster: Cluster, pauses: Pauses, after_step: Callable[[], None]) -> None:
        self._home, self._configuration, self._journal = local.home, local.configuration, local.journal
        self._state, self._job_table, self._attempts = local.state, local.job_table, local.attempts
        self._monitor, self._estimator = local.monitor, local.estimator
        self._neighbours = Neighbours(local.configuration.settings.host.shared_folder)
        self.allowances = Allowances(local.home.allowances, local.attempts.by_job, self.wake)
        self._cores = len(os.sched_getaffinity(0))
        self._due = False
        self._denied_since: float | None = None
        self.stopping = False
        self._cluster, self._pauses, self._after_step = cluster, pauses, after_step

    def wake(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._step_if_due)

    def _step_if_due(self) -> None:
        if self._due:
            self.step()

    def step(self) -> None:
        self._due = True  # the changes made here need no further step
        try:
            rules, cards = self._configuration.settings.scheduling, self._monitor.attribution.cards
            self._state.recent_use = advanced(self._state.recent_use, cards, self._running(), uptime_s(), rules)
            self._attempts.reconcile()
            self.allowances.forget_ended()
            self._job_table.begin_due()
            attached = self._job_table.waiting_attached.values()
            self._job_table.set_suspended({job.id for job in attached if job.holder and _is_stopped(job.holder[0])})
            self._cluster.after_step(self._start_jobs())
        finally:
            self._due = False
        self._after_step()

    def _start_jobs(self) -> list[Start]:
        """Returns the planned starts of jobs in the shared queue, which this host must take first."""
        shared: list[Start] = []
        try:
            plan_again = (bool(self._job_table.backlog) or self._may_change_running()) and self._has_turn()
            while plan_again:
                snapshot, now = self.snapshot(), time.time()
                decided = plan(snapshot, now)
                self._change_running(decided)
                starts, own = decided.starts, self._job_table.jobs
                shared = [start for start in starts if start.job not in own]
                starts = [start for start in starts if start.job in own]
                running = self._running() if decided.sizes else snapshot.running
                plan_again = self._start(self.allowances.make_way(snapshot, running, starts, now), snapshot.cards, now)
        except OSError as error:
            log.warning("A job cannot be handed to a worker: %s", error)
        finally:
            self._neighbours.publish(self._reservations())
            self._neighbours.end_turn()
        return shared

    def _may_change_running(self) -> bool:
        return any(run.control.pausing or run.job.resources.auto_mem for run in self._attempts.all)

    def _change_running(self, decided: Plan) -> None:
        attempts = self._attempts
        for job_id, mib in decided.sizes.items():
            attempts.resize(attempts.by_job[job_id], mib)
        for job_id, why in decided.preemptions.items():
            attempts.preempt(attempts.by_job[job_id], f"preempted: {why}")
        for job_id, for_job in decided.pauses.items():
            self._pauses.ask(attempts.by_job[job_id], for_job)
        for job_id in decided.resumes:
            self._pauses.resume(attempts.by_job[job_id])

    def _start(self, starts: Sequence[Start], cards: Sequence[Card], now: float) -> bool:
        """Returns whether a sweep ran out of waiting members, since those that replace them may fit too."""
        sweeps = set()
        for start in starts:
            if self._cluster.may_start(job := self._job_table.jobs[start.job], start.gpus):
                self._attempts.start(start, cards, now, self.allowances.file_of(start.job))
                sweeps.add(job.sweep or 0)
        exhausted = any(sweep in self._job_table.sweeps and not self._has_waiting_member(sweep) for sweep in sweeps)
        for sweep in sweeps:
            self._job_table.fill(sweep)
        return exhausted

    def _has_waiting_member(self, sweep_id: int) -> bool:
        return any(self._job_table.backlog.get(job_id) for job_id in self._job_table.members[sweep_id])

    def _has_turn(self) -> bool:
        if self._neighbours.take_turn():
            self._denied_since = None
            return True
        self._denied_since = self._denied_since or time.monotonic()
        if time.monotonic() - self._denied_since > TURN_PATIENCE_S:
            return True
        asyncio.get_running_loop().call_later(TURN_RETRY_S, self.wake)
        return False

    def _reservations(self) -> list[Reservation]:
        uuids = {card.index: card.uuid for card in self._monitor.attribution.cards}
        return [
            Reservation(
                gpus=tuple(uuids.get(index, "") for index in run.job.attempt.gpus),
                mib=run.job.attempt.reserved_mib,
                worker=root[0] if (root := run.claim.worker or run.job.holder) else None,
            )
            for run in self._attempts.all
            if run.job.attempt.gpus
        ]

    def _running(self) -> list[RunningJob]:
        warm_after_s = self._configuration.settings.jobs.warm_after_s
        return [run.as_running(warm_after_s) for run in self._attempts.all]

    def _cards(self) -> Sequence[Card]:
        drains = self._state.drains
        cards = with_neighbours(self._monitor.cards, self._neighbours.read(), self._attempts.table)
        return [replace(card, unavailable=drains[card.uuid]) if card.uuid in drains else card for card in cards]

    @property
    def storage_problem(self) -> str | None:
        if shutil.disk_usage(self._home.private).free < self._configuration.settings.limits.free_disk_mib * MIB:
            return f"the disk that holds {self._home.folder} is full"
        return self._journal.problem

    def snapshot(self) -> Snapshot:
        running, use = self._running(), Counter(self._state.recent_use.use)
        use.update(self._cluster.use_elsewhere())
        stopping = "the daemon is stopping" if self.stopping else None
        return Snapshot(
            cards=self._cards(),
            running=running,
            backlog=self._job_table.backlog,
            estimator=self._estimator,
            recent=replace(self._state.recent_use, use=use),
            cards_elsewhere=self._cluster.cards_elsewhere(),
            rules=self._configuration.settings.scheduling,
            cores=self._cores,
            ram_mib=min(self._monitor.total_ram_mib, self._monitor.free_ram_mib + sum(j.ram_mib for j in running)),
            bookings=[
                Booking(id=each.id, user=each.user, gpus=each.gpus, begins_at=each.begins_at, ends_at=each.ends_at)
                for each in self._state.booking_views(self._monitor.attribution.cards, None)
            ],
            paused=stopping or self.storage_problem or self._state.drains.get(WHOLE_MACHINE),
        )

    def close(self) -> None:
        self._neighbours.close()
