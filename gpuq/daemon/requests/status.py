"""The requests behind `gpuq status`: this host's cards, queue and notices."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from itertools import chain, filterfalse, islice, zip_longest
from operator import attrgetter

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.places import Places
from gpuq.daemon.requests.queries import Watchers
from gpuq.daemon.state import DaemonState
from gpuq.daemon.views import Viewer, ViewerFor
from gpuq.host.cuda_probe import REMEDY
from gpuq.host.reading import Reading
from gpuq.host.without_daemon import gpu_views
from gpuq.models.job import Job
from gpuq.models.packed import unpacked
from gpuq.models.sweep import Sweep
from gpuq.models.views import Alike, GpuView, Lines, Status
from gpuq.protocol import MAX_LISTED, ListWaiting, Look
from gpuq.scheduler.deadlock import deadlocked
from gpuq.scheduler.explain import blocking_notices
from gpuq.scheduler.snapshot import Card, Snapshot
from gpuq.text import name_gpus
from gpuq.units import format_room, format_size

PAGE = 200
FEWEST_ALIKE, ALIKE_PAGE = 16, 2000
MAX_SWEEPS = 50
MAX_NAMED_IN_DEADLOCK = 8
ADOPTION_MARGIN = 1.1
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
        listed = self._first_waiting(viewer.places, request) if request.waiting or request.everyone else []
        waiting = [job_table.jobs[job_id] for job_id in listed]
        ended = list(islice(filter(wanted, reversed(job_table.recent_jobs.values())), request.ended))[::-1]
        open_sweeps = islice((sweep for sweep in job_table.sweeps.values() if wanted(sweep.template)), MAX_SWEEPS)
        ended_sweeps = [sweep for sweep in job_table.recent_sweeps.values() if wanted(sweep.template)]
        return Status(
            now=viewer.now,
            gpus=tuple(self._gpus(viewer)),
            jobs=tuple(viewer.lines([*running, *waiting, *ended])),
            sweeps=tuple(viewer.sweeps([*open_sweeps, *ended_sweeps[::-1][: request.ended]])),
            counts=job_table.counters.totals(request.user),
            bookings=tuple(self.state.booking_views(viewer.snapshot.cards, self.cluster.name)),
            notices=tuple(self._notices(viewer)),
        )

    def _gpus(self, viewer: Viewer) -> Iterator[GpuView]:
        snapshot, now = viewer.snapshot, viewer.now
        reading = self.monitor.attribution.reading if self.monitor.is_fresh else Reading()
        shares = ((run.job.id, index, share) for run in self.attempts.all for index, share in run.shares.items())
        untold = {(job_id, index) for job_id, index, share in shares if share.mib is None}
        reservations = [] if viewer.snapshot.paused else viewer.round.reservations
        kept = {index: each.job.id for each in reversed(reservations) for index in each.cards}  # for the first job
        booked = {index: each.user for each in snapshot.bookings if each.begins_at <= now for index in each.gpus}
        for gpu in gpu_views(snapshot, reading, untold):
            yield gpu.but(host=self.cluster.name, kept_for=kept.get(gpu.index), booked_by=booked.get(gpu.index))

    def _first_waiting(self, places: Places, request: Look) -> list[int]:
        """Jobs in no sweep: those that have a place in line, in its order, and then those that cannot start yet."""
        singles = {user: ids for user, ids in self.job_table.singles.items() if ids and request.user in (None, user)}
        placed, unplaced = list[tuple[int, int]](), list[list[int]]()
        firsts = []
        for user, ids in singles.items():
            # Sweeps' members have places too, but are not listed.
            members = sum(len(self.job_table.members[sweep.id]) for sweep in self._sweeps_of(user))
            own = places.of_user(user, max(1, request.waiting) + members).items()
            line = sorted((place, job_id) for job_id, place in own if job_id in ids)
            placed += line
            firsts.append(line[0][1] if line else min(ids))
            if len(line) < min(request.waiting, len(ids)):
                unplaced.append(sorted(islice(filterfalse(self.job_table.backlog.get, ids), request.waiting)))
        # Users take turns among the rest, so that one long chain hides nobody.
        turns = filter(None, chain.from_iterable(zip_longest(*unplaced)))
        listed = list(islice(chain((job_id for _, job_id in sorted(placed)), turns), request.waiting))
        listed = list(dict.fromkeys([*listed, *firsts[: MAX_LISTED * request.everyone]]))
        order = {job_id: place for place, job_id in placed}
        return sorted(listed, key=lambda job_id: (order.get(job_id, math.inf), job_id))

    def _sweeps_of(self, user: str) -> Iterator[Sweep]:
        return (sweep for sweep in self.job_table.sweeps.values() if sweep.template.account.name == user)

    def _notices(self, viewer: Viewer) -> Iterator[str]:
        """Those for the public name none of the daemon's files."""
        caller, snapshot, public = viewer.caller, viewer.snapshot, viewer.caller is ANYONE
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
        if problem := self.configuration.problem:
            yield "The settings have a mistake: `gpuq status` shows it." if public else problem
        if repair := self.state.repair_notice:
            yield "The stored state was repaired: `gpuq status` says how." if public else repair
        if snapshot.backlog:
            yield from _own_outsiders(caller, snapshot)
            yield from blocking_notices(viewer.round, caller.account.name)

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
        job_table, jobs = self.job_table, self.job_table.jobs.entries.copy()  # the job table changes between pages
        users = [user for user in job_table.singles if request.user in (None, user)]
        # The first job of each line may be starting, or have a reservation. The rest share one reason to wait.
        lines = ((job_table.singles[user], ids[1:]) for user in users for ids in job_table.backlog.lines(user))
        groups = [group for own, ids in lines if len(group := list(filter(own.__contains__, ids))) >= FEWEST_ALIKE]
        unlisted = set(chain.from_iterable(job_table.singles[user] for user in users))
        viewer, places = self.viewer_for(caller), dict[int, int]()
        for user in users:  # all at one moment, so that no two jobs get the same
            places |= viewer.places.of_user(user)
        for line, ids in zip(viewer.lines([unpacked(jobs[ids[-1]]) for ids in groups]), groups, strict=True):
            for start in range(0, len(ids), ALIKE_PAGE):
                page = map(jobs.__getitem__, ids[start : start + ALIKE_PAGE])
                if rows := [_DIFFERENCES(job) for job in page if job.attempt_number == line.attempt]:
                    listed, names, times = zip(*rows, strict=True)
                    unlisted.difference_update(listed)
                    own = tuple(map(places.get, listed))
                    yield Lines(alike=Alike(line=line, ids=listed, names=names, submitted_at=times, places=own))
                await asyncio.sleep(0)
        others = sorted(unlisted)
        for start in range(0, len(others), PAGE):
            rest = [job for job in map(job_table.jobs.get, others[start : start + PAGE]) if job and job.state.waiting]
            page_lines = self.viewer_for(caller).lines(rest, with_places=False)
            yield Lines(
                jobs=tuple(line.but(place=places[line.id]) if line.id in places else line for line in page_lines)
            )
            await asyncio.sleep(0)


def _renumbered(reading: Reading) -> Iterator[str]:
    moved = {gpu.index: gpu.driver_index for gpu in reading.gpus if gpu.driver_index is not None}
    if moved := {number: index for number, index in moved.items() if index != number}:
        ours, theirs = name_gpus(moved), name_gpus(moved.values())
        yield f"The driver has renumbered: what gpuq calls {ours}, nvidia-smi calls {theirs}."


def _own_outsiders(caller: Caller, snapshot: Snapshot) -> Iterator[str]:
    held = defaultdict[tuple[str, int, bool], list[tuple[Card, int]]](list)
    for card in snapshot.cards:
        harmless_mib = card.capacity_mib * snapshot.rules.idle_outsider_percent / 100
        for outsider in card.outsiders:
            if outsider.user == caller.account.name and outsider.pid and (outsider.util or outsider.mib > harmless_mib):
                held[outsider.what, outsider.pid, outsider.graphics].append((card, outsider.mib))
    for (what, pid, graphics), parts in held.items():
        where = ", ".join(f"{format_size(mib)} of GPU {card.index}" for card, mib in parts)
        wanted_mib = 1024 * math.ceil(max(mib for _, mib in parts) * ADOPTION_MARGIN / 1024)
        size = format_room(min(wanted_mib, *(card.capacity_mib for card, _ in parts)))
        offer = f": `gpuq adopt {pid} --mem {size}` makes it a job" if wanted_mib and not graphics else ""
        yield f"Your {what} (pid {pid}) holds {where} outside the queue while jobs wait{offer}."
