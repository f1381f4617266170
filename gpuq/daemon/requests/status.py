"""The requests behind `gpuq status`: this host's cards, queue and notices."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import attrgetter

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.requests.queries import Watchers
from gpuq.daemon.state import DaemonState
from gpuq.daemon.views import ViewerFor
from gpuq.host.cuda_probe import REMEDY
from gpuq.host.reading import Reading
from gpuq.host.without_daemon import gpu_views
from gpuq.models.job import Job
from gpuq.models.views import Alike, GpuView, Holding, Lines, Status
from gpuq.protocol import ListWaiting, Look
from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.deadlock import deadlocked
from gpuq.scheduler.explain import queue_order
from gpuq.scheduler.snapshot import Snapshot
from gpuq.text import name_gpus
from gpuq.units import format_size

PAGE = 200
FEWEST_ALIKE, ALIKE_PAGE = 16, 2000
MAX_SWEEPS = 50
MAX_NAMED_IN_DEADLOCK = 8
_DIFFERENCES = attrgetter("id", "name", "submitted_at")


@dataclass
class StatusQueries:
    configuration: Configuration
    state: DaemonState
    job_table: JobTable
    attempts: Attempts
    monitor: Monitor
    cluster: Cluster
    viewer_for: ViewerFor
    watchers: Watchers

    async def status(self, caller: Caller, request: Look) -> Status:
        await self.monitor.fresh(self.configuration.settings.host.sample_every_s)
        caller = caller.for_viewing(request)
        job_table, viewer = self.job_table, self.viewer_for(caller)

        def wanted(job: Job) -> bool:
            return request.user in (None, job.account.name)

        running = sorted((run.job for run in self.attempts.all if wanted(run.job)), key=lambda job: job.id)
        next_up = [job.id for job in queue_order(viewer.snapshot, viewer.now, request.waiting)]
        listed = [
            job_id
            for job_id in next_up
            if job_id in job_table.jobs and wanted(job := job_table.jobs[job_id]) and not job.sweep
        ]
        # The rest of the list is shared among users, so that one long queue hides nobody.
        listed += islice(self._take_turns(request.user), 2 * request.waiting)
        waiting = [job_table.jobs[job_id] for job_id in islice(dict.fromkeys(listed), request.waiting)]
        ended = list(islice(filter(wanted, reversed(job_table.recent_jobs.values())), request.ended))[::-1]
        open_sweeps = islice((sweep for sweep in job_table.sweeps.values() if wanted(sweep.template)), MAX_SWEEPS)
        ended_sweeps = [sweep for sweep in job_table.recent_sweeps.values() if wanted(sweep.template)]
        return Status(
            now=viewer.now,
            gpus=tuple(self._gpus(viewer.snapshot)),
            jobs=tuple(viewer.lines([*running, *waiting, *ended])),
            sweeps=tuple(viewer.sweeps([*open_sweeps, *ended_sweeps[::-1][: request.ended]])),
            counts=job_table.counters.totals(request.user),
            notices=tuple(self._notices(caller, viewer.snapshot)),
        )

    def _gpus(self, snapshot: Snapshot) -> Iterator[GpuView]:
        running = {job.id: job for job in snapshot.running}
        for gpu, card in zip(gpu_views(snapshot, self.monitor.attribution.reading), snapshot.cards, strict=True):
            holdings = (
                Holding(
                    job=job.id,
                    user=job.user,
                    used_mib=job.used_mib.get(card.index, 0),
                    reserved_mib=held_mib(job, card),
                )
                for job in (running[job_id] for job_id in gpu.jobs)
            )
            yield gpu.but(holdings=tuple(holdings), host=self.cluster.name)

    def _take_turns(self, user: str | None) -> Iterator[int]:
        """Every user's first waiting job, then every user's second, and so on."""
        lines = [iter(ids) for owner, ids in self.job_table.singles.items() if user in (None, owner)]
        while heads := sorted(chain.from_iterable(islice(line, 1) for line in lines)):
            yield from heads

    def _notices(self, caller: Caller, snapshot: Snapshot) -> Iterator[str]:
        if snapshot.paused:
            yield f"No job starts now: {snapshot.paused}."
        if problem := self.monitor.attribution.reading.problem:
            yield f"No GPU can be used: {problem}."
        yield from self._cuda_problems()
        yield from self._deadlock(snapshot)
        for run in self.attempts.all:
            if run.fills_disk:
                job = run.job
                yield f"{job.account.name}'s job {job.id} {run.fills_disk}: `gpuq cancel {job.id}` stops it."
        yield from _renumbered(self.monitor.attribution.reading)
        yield from filter(None, (self.configuration.problem, self.state.repair_notice))
        if snapshot.backlog:
            yield from _own_outsiders(caller, snapshot)

    def _deadlock(self, snapshot: Snapshot) -> Iterator[str]:
        job_table, waits = self.job_table, defaultdict[int, set[int]](set)
        if not self.watchers:
            return
        job_of_pid = {process.id.pid: run.job.id for run in self.attempts.all for process in run.processes.members}
        for any_id, watchers in self.watchers.items():
            for job_id in map(job_of_pid.get, watchers.values()):
                if job_id and job_id != any_id:  # a `gpuq run` follows its own job
                    waits[job_id].add(any_id)

        def needs(any_id: int) -> list[int]:
            return [*job_table.dependencies.unmet(any_id), *job_table.members.get(any_id, ())]

        if waits and (stuck := deadlocked(snapshot, time.time(), waits, needs)):
            pairs = [
                f"{job_table.jobs[job].account.name}'s job {job} waits for {other}" for job, other in stuck.items()
            ]
            more = f" and {len(pairs) - MAX_NAMED_IN_DEADLOCK} more" if len(pairs) > MAX_NAMED_IN_DEADLOCK else ""
            yield (
                f"Deadlock: {', '.join(pairs[:MAX_NAMED_IN_DEADLOCK])}{more}. What they wait for cannot run until one "
                f"of them ends: `gpuq cancel {max(stuck)}` ends the latest. Next time, chain the jobs with --after."
            )

    def _cuda_problems(self) -> Iterator[str]:
        problems = self.monitor.cuda.problems
        if cards := [card for card in self.monitor.attribution.cards if card.uuid in problems]:
            where = name_gpus(card.index for card in cards)
            yield f"Jobs wait, as {problems[cards[0].uuid]} on {where}: {REMEDY}."

    async def list_waiting(self, caller: Caller, request: ListWaiting) -> AsyncGenerator[Lines]:
        job_table, jobs = self.job_table, self.job_table.jobs.copy()  # the job table changes between pages
        users = [user for user in job_table.singles if request.user in (None, user)]
        # The first job of each line may be starting, or have a reservation. The rest share one reason to wait.
        lines = ((job_table.singles[user], ids[1:]) for user in users for ids in job_table.backlog.lines(user))
        groups = [group for own, ids in lines if len(group := list(filter(own.__contains__, ids))) >= FEWEST_ALIKE]
        unlisted = set(chain.from_iterable(job_table.singles[user] for user in users))
        for line, ids in zip(self.viewer_for(caller).lines([jobs[ids[-1]] for ids in groups]), groups, strict=True):
            for start in range(0, len(ids), ALIKE_PAGE):
                page = map(jobs.__getitem__, ids[start : start + ALIKE_PAGE])
                if rows := [_DIFFERENCES(job) for job in page if len(job.attempts) == line.attempt]:
                    listed, names, times = zip(*rows, strict=True)
                    unlisted.difference_update(listed)
                    yield Lines(alike=Alike(line=line, ids=listed, names=names, submitted_at=times))
                await asyncio.sleep(0)
        others = sorted(unlisted)
        for start in range(0, len(others), PAGE):
            rest = [job for job in map(job_table.jobs.get, others[start : start + PAGE]) if job and job.state.waiting]
            yield Lines(jobs=tuple(self.viewer_for(caller).lines(rest)))
            await asyncio.sleep(0)


def _renumbered(reading: Reading) -> Iterator[str]:
    moved = {gpu.index: gpu.driver_index for gpu in reading.gpus if gpu.driver_index is not None}
    if moved := {number: index for number, index in moved.items() if index != number}:
        ours, theirs = name_gpus(moved), name_gpus(moved.values())
        yield f"The driver has renumbered: what gpuq calls {ours}, nvidia-smi calls {theirs}."


def _own_outsiders(caller: Caller, snapshot: Snapshot) -> Iterator[str]:
    held: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for card in snapshot.cards:
        harmless_mib = card.capacity_mib * snapshot.rules.idle_outsider_percent / 100
        for outsider in card.outsiders:
            if outsider.user == caller.account.name and outsider.pid and (outsider.util or outsider.mib > harmless_mib):
                held.setdefault((outsider.what, outsider.pid), []).append((card.index, outsider.mib))
    for (what, pid), parts in held.items():
        where = ", ".join(f"{format_size(mib)} of GPU {index}" for index, mib in parts)
        yield f"Your {what} (pid {pid}) holds {where} outside the queue while jobs wait."
