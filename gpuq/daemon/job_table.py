"""The jobs and sweeps that have not ended, in memory. Every change to a record goes through here."""

import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from gpuq.daemon.dependencies import Dependencies, never_runs
from gpuq.daemon.journal import Journal
from gpuq.daemon.queue_counters import QueueCounters
from gpuq.daemon.scheduler_inputs import as_waiting
from gpuq.errors import Unavailable
from gpuq.host.accounts import group_names
from gpuq.models.job import Job, Result, Stub, job_or_stub
from gpuq.models.packed import PackedJob, PackedJobs
from gpuq.models.request import Account, Grid
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.backlog import Backlog, JobById, WaitingJob
from gpuq.scheduler.estimator import program_words
from gpuq.store.records import RECENT_JOBS, Saved

# This many of a sweep's waiting members have records at a time.
WINDOW = 32


class JobTable:
    def __init__(self, journal: Journal, saved: Saved, on_change: Callable[[int], None]) -> None:
        self._journal = journal
        self._on_change = on_change
        self.jobs = PackedJobs()  # those on this host
        self.stubs: dict[int, Stub] = {}
        self.sweeps = {sweep.id: sweep for sweep, _ in saved.sweeps}
        self.grids = {sweep.id: grid for sweep, grid in saved.sweeps}
        self.members: dict[int, set[int]] = defaultdict(set)  # of each sweep: those in `jobs` or `stubs`
        self.singles: dict[str, dict[int, None]] = defaultdict(dict)  # by user: waiting, and in no sweep
        self.accounts: Counter[Account] = Counter()  # how many jobs and stubs each has
        self.waiting_attached: dict[int, Job] = {}
        self.suspended: set[int] = set()  # those of them whose client is stopped, as by Ctrl-Z
        self.postponed: set[int] = set()  # queued, but kept from the scheduler until `try_again`
        self.early: dict[int, float] = {}  # queued, but kept from the scheduler until that time, by --begin
        self._next_begin_at = math.inf
        self.to_post: dict[int, Job] = {}  # free to start, and due to be put in the shared queue
        self.recent_jobs = {job.id: job for job in saved.recent if _is_listed_singly(job)}
        self.recent_sweeps = {sweep.id: sweep for sweep in saved.recent_sweeps}
        self.backlog = Backlog()
        self._builder: Callable[[tuple[str, ...]], JobById] = cache(lambda groups: partial(self._as_waiting, groups))
        self.counters = QueueCounters()
        self.dependencies = Dependencies()
        self._ended: deque[tuple[int, State]] = deque()
        self._load(saved)
        self.groups_at_load = {account: group_names(account) for account in self.accounts}

    def _load(self, saved: Saved) -> None:
        # Every id must be known first, since a job can wait for a later one.
        for job in saved.jobs:
            entry = job if isinstance(job, PackedJob) else job_or_stub(job)
            if isinstance(entry, Stub):
                self.stubs[job.id] = entry
            else:
                self.jobs.entries[job.id] = entry
        for sweep, grid in saved.sweeps:
            self._open(sweep.id, sweep.template, grid)
            self.counters.count(sweep.template, sweep.unmade)
        # By the id of the job that they are like, if that waits for nothing but room or a release.
        alike: dict[int, tuple[Job, dict[int, None], list[PackedJob]]] = {}
        for job in saved.jobs:
            if isinstance(job, PackedJob):
                if group := alike.get(job.like.id):
                    _, singles, members = group
                    singles[job.id] = None
                    members.append(job)
                    continue
                job = job.unpack()
            self._open(job.id, job)
            self._index(job_or_stub(job))
            if not (job.needs or job.singleton or job.begin_at):
                alike[job.id] = job, self.singles[job.account.name], []
        groups = [self._index_alike(like, members) for like, _, members in alike.values() if members]
        self.backlog.add_alike(filter(None, groups))

    def _index_alike(self, like: Job, jobs: list[PackedJob]) -> tuple[WaitingJob, list[int], JobById] | None:
        """Does for a group what `_open` and `_index` do for each job. Returns what the backlog can take in bulk."""
        self.counters.count_alike(like, jobs)
        self.accounts[like.account] += len(jobs)
        if not (first := self.backlog.get(like.id)):
            return None
        words, build, same_program = program_words(like.command.argv), self._builder(first.groups), []
        for job in jobs:
            if words and job.argv[: len(words)] == words:
                same_program.append(job.id)
            else:
                self.backlog.add(build(job.id))
        return first, same_program, build

    def _as_waiting(self, groups: tuple[str, ...], job_id: int) -> WaitingJob:
        """The groups are those under which the backlog filed the job, since their names can change."""
        waiting = as_waiting(self.jobs[job_id], None)
        return waiting if waiting.groups == groups else replace(waiting, groups=groups)

    def is_open(self, any_id: int) -> bool:
        return any_id in self.jobs or any_id in self.stubs or any_id in self.sweeps

    def record(self, job_id: int) -> Job | None:
        """The record of an open job or stub, or of one whose end is not yet stored."""
        entry = self._entry(job_id)
        return _record_of(entry) if entry else self._journal.unsaved(job_id)

    def records(self) -> list[Job]:
        return [*self.jobs.values(), *(stub.record for stub in self.stubs.values())]

    def running(self) -> list[Job]:
        whole = (job for job in self.jobs.entries.values() if not isinstance(job, PackedJob))
        return [job for job in whole if job.state is State.RUNNING]

    def _entry(self, job_id: int) -> Job | Stub | None:
        return self.jobs.get(job_id) or self.stubs.get(job_id)

    def put(self, job: Job) -> None:
        """Adds or replaces a record. If its route says that the job is away, it is kept as a `Stub`."""
        entry, old_entry = job_or_stub(job), self._entry(job.id)
        old = _record_of(old_entry) if old_entry else None
        changes = self._journal.changes.jobs
        changes[job.id] = changes.get(job.id, (old,))[0], job
        if old_entry and old:
            self._unindex(old_entry)
            # A job that replaces its stub can differ from it in anything, and an owner can get a name late.
            if type(old_entry) is not type(entry) or old.account.name != job.account.name:
                self.counters.count_bytes(job, 1)
                self.counters.count_bytes(old, -1)
        else:
            self._open(job.id, job)
        if job.ended_at:
            self._close(job)
        else:
            self._index(entry)
        self._on_change(job.id)
        if job.sweep:
            self._on_change(job.sweep)

    def try_again(self, job_id: int) -> bool:
        """Returns whether the job still waits."""
        self.postponed.discard(job_id)
        if job := self.jobs.get(job_id):
            self._unindex(job)
            self._index(job)
        return job is not None

    def begin_due(self) -> None:
        if (now := time.time()) >= self._next_begin_at:
            for job_id in [job_id for job_id, begin_at in self.early.items() if begin_at <= now]:
                self.try_again(job_id)
                self._on_change(job_id)
            self._next_begin_at = min(self.early.values(), default=math.inf)

    async def flush(self) -> None:
        """Waits until every change is on disk."""
        if not await self._journal.synced():
            raise Unavailable("The change is made but not yet stored, as Redis does not answer: check it later.")

    def add_shared(self, job: Job) -> None:
        """Lets the scheduler plan with a job of the shared queue, which this host could take."""
        if not (waiting := self.backlog.get(job.id)) or waiting.groups != group_names(job.account):
            self.backlog.add(as_waiting(job, None))
            self._on_change(job.id)

    def remove_shared(self, job_id: int) -> None:
        if job_id not in self.jobs and self.backlog.get(job_id):
            self.backlog.remove(job_id)
            self._on_change(job_id)

    def add_sweep(self, sweep: Sweep, grid: Grid) -> None:
        self.grids[sweep.id] = self._journal.changes.grids[sweep.id] = grid
        self._open(sweep.id, sweep.template, grid)
        self.put_sweep(sweep)
        self.fill(sweep.id)

    def put_sweep(self, sweep: Sweep) -> None:
        if old := self.sweeps.get(sweep.id):
            self.counters.count(old.template, -old.unmade)
            if old.template.account.name != sweep.template.account.name:
                self.counters.count_bytes(sweep.template, 1, self.grids[sweep.id])
                self.counters.count_bytes(old.template, -1, self.grids[sweep.id])
        self.counters.count(sweep.template, sweep.unmade)
        self.sweeps[sweep.id] = sweep
        if result := sweep.result:
            sweep = sweep.but(ended_at=time.time())
            del self.sweeps[sweep.id]
            self.members.pop(sweep.id, None)
            self.counters.count_bytes(sweep.template, -1, self.grids.pop(sweep.id))
            _remember(self.recent_sweeps, sweep.id, sweep)
            self._tell_dependents(sweep.id, result)
        self._journal.changes.sweeps[sweep.id] = sweep
        self._on_change(sweep.id)

    def fill(self, sweep_id: int) -> None:
        """Makes records for the members whose turn is near."""
        sweep = self.sweeps.get(sweep_id)
        if not sweep or not sweep.unmade or sweep.template.state.ended:
            return
        alike = (job for job in map(self._entry, self.members[sweep_id]) if job and job.state is sweep.template.state)
        room = WINDOW - len(list(islice(alike, WINDOW)))
        made, ids = sweep.made, list[int]()
        while len(ids) < room and made < sweep.size:
            if not sweep.has_record(sweep.member_ids[made]):
                ids.append(sweep.member_ids[made])
            made += 1
        if ids:
            self.put_sweep(sweep.but(made=made, made_early=sweep.made_early[bisect_left(sweep.made_early, made) :]))
            for job_id in ids:
                self.put(sweep.member(self.grids[sweep_id], job_id))

    def members_of(self, sweep_id: int) -> list[Job | Stub]:
        return list(filter(None, map(self._entry, sorted(self.members.get(sweep_id, ())))))

    def waiting_under(self, any_id: int) -> list[Job]:
        """The job, or the members of the sweep, that wait on this host."""
        jobs = map(self.jobs.get, sorted(self.members.get(any_id, [any_id])))
        return [job for job in jobs if job and job.state.waiting]

    def unmade(self, job_id: int) -> Job | None:
        """A member of an open sweep that has no record of its own."""
        for sweep in self.sweeps.values():
            if job_id in sweep.member_ids and not sweep.has_record(job_id):
                return sweep.member(self.grids[sweep.id], job_id)
        return None

    def single_out(self, ids: Iterable[int]) -> None:
        """Makes records early for any waiting sweep members among these, so that they can be changed singly."""
        early: dict[int, list[Job]] = defaultdict(list)
        for job_id in ids:
            if job_id not in self.jobs and (job := self.unmade(job_id)) and job.sweep and not job.ended_at:
                early[job.sweep].append(job)
        for sweep_id, members in early.items():
            sweep = self.sweeps[sweep_id]
            positions = {*sweep.made_early, *(sweep.member_ids.index(job.id) for job in members)}
            self.put_sweep(sweep.but(made_early=tuple(sorted(positions))))
            for job in members:
                self.put(job)

    def withdraw(self, any_id: int, result: Result) -> None:
        """Ends whatever still waits under this id."""
        now = time.time()
        if (sweep := self.sweeps.get(any_id)) and sweep.template.state.waiting:
            self.put_sweep(sweep.but(template=sweep.template.ended_as(result, now)))
        for job in self.waiting_under(any_id):
            self.put(job.ended_as(result, now))

    def set_suspended(self, ids: set[int]) -> None:
        """Keeps these waiting jobs from starting, and lets any others that were suspended start again."""
        changed, self.suspended = ids ^ self.suspended, ids
        for job in filter(None, map(self.waiting_attached.get, changed)):
            self.backlog.remove(job.id)
            if job.id not in ids and job.state is State.QUEUED and not self.dependencies.unmet(job.id):
                self.backlog.add(as_waiting(job, None))

    def regroup(self, uids: Container[int]) -> None:
        """The names of these users' groups may have changed, and the backlog holds copies of them."""
        groups_of = cache(group_names)
        for job in self.jobs.entries.values():
            waiting = self.backlog.get(job.id) if job.account.uid in uids else None
            if waiting and waiting.groups != (groups := groups_of(job.account)):
                self.backlog.add(replace(waiting, groups=groups))

    def store_again(self) -> None:
        """Writes everything in memory again, after Redis has lost its latest writes."""
        changes = self._journal.changes
        changes.jobs |= {job.id: (None, job) for job in (*self.recent_jobs.values(), *self.records())}
        changes.environments |= self._journal.environments
        changes.sweeps |= self.sweeps
        changes.grids |= self.grids

    def _open(self, any_id: int, job: Job, grid: Grid | None = None) -> None:
        self.counters.count_bytes(job, 1, grid)
        # A job that has been in the shared queue had its dependencies met before it was posted.
        if (job.needs or job.singleton) and not (job.route and job.route.number):
            self.dependencies.add(any_id, job, self.is_open)
            self._wait_for_namesake(job)
        if job.sweep in self.sweeps:
            self.members[job.sweep].add(job.id)

    def _wait_for_namesake(self, job: Job) -> bool:
        """A singleton waits for one earlier job at a time, so that a chain of them takes no more than its length."""
        if not job.singleton or job.attempts:
            return False
        own = sweep.template if (sweep := self.sweeps.get(job.sweep or 0)) else job
        others: list[Job | PackedJob] = [*self.jobs.entries.values(), *(stub.record for stub in self.stubs.values())]
        others += (sweep.template for sweep in self.sweeps.values())
        named = (other for other in others if other.name == own.name and other.account.uid == own.account.uid)
        if latest := max((other.id for other in named if other.id < own.id and not other.sweep), default=None):
            self.dependencies.add_one(job.id, latest)
        return latest is not None

    def _index(self, job: Job | Stub) -> None:
        self.counters.count(job, 1)
        self.accounts[_record_of(job).account] += 1
        if isinstance(job, Stub):
            self.jobs.pop(job.id, None)
            self.stubs[job.id] = job
            return
        job = self.jobs.add(job)
        if job.state.waiting and not job.sweep:
            self.singles[job.account.name][job.id] = None
        if job.state.waiting and job.holder:
            self.waiting_attached[job.id] = job
        if job.state is State.QUEUED and not self.dependencies.unmet(job.id) and job.id not in self.postponed:
            if job.begin_at and job.begin_at > time.time():
                self.early[job.id] = job.begin_at
                self._next_begin_at = min(self._next_begin_at, job.begin_at)
            elif job.needs_host:
                self.to_post[job.id] = job
            elif job.id not in self.suspended:
                waiting = as_waiting(job, self.sweeps.get(job.sweep or 0))
                is_packed = isinstance(self.jobs.entries[job.id], PackedJob)
                self.backlog.add(waiting, self._builder(waiting.groups) if is_packed else None)

    def _unindex(self, job: Job | Stub) -> None:
        """Leaves it in `jobs`, so that a change keeps the order there."""
        account = _record_of(job).account
        self.counters.count(job, -1)
        self.accounts[account] -= 1
        for index in (self.singles[account.name], self.waiting_attached, self.early, self.to_post, self.stubs):
            index.pop(job.id, None)
        self.backlog.remove(job.id)

    def _close(self, job: Job) -> None:
        self.jobs.pop(job.id, None)
        self.counters.count_bytes(job, -1)
        if sweep := self.sweeps.get(job.sweep or 0):
            self.members[sweep.id].discard(job.id)
            self.put_sweep(sweep.but(ended=sweep.ended | {job.state: sweep.ended.get(job.state, 0) + 1}))
        elif _is_listed_singly(job):
            _remember(self.recent_jobs, job.id, job)
        self._tell_dependents(job.id, job.state)

    def _tell_dependents(self, any_id: int, state: State) -> None:
        self._ended.append((any_id, state))
        # A chain can be longer than the stack is deep, so only the outermost call works through it.
        if len(self._ended) > 1:
            return
        while self._ended:
            ended, state = self._ended[0]
            freed, doomed = self.dependencies.end(ended, state is State.SUCCEEDED)
            for dependent in doomed:
                self.withdraw(dependent, never_runs(ended, state))
            for dependent in freed:
                if (sweep := self.sweeps.get(dependent)) and not self._wait_for_namesake(sweep.template):
                    self.put_sweep(sweep.but(template=sweep.template.but(queued_at=time.time())))
                elif (job := self.jobs.get(dependent)) and not self._wait_for_namesake(job):
                    self.put(job.but(queued_at=time.time()))
            self._ended.popleft()


def _record_of(job: Job | Stub) -> Job:
    return job.record if isinstance(job, Stub) else job


def _is_listed_singly(record: Job) -> bool:
    return not record.sweep and isinstance(job_or_stub(record), Job)


def _remember[Ended: (Job, Sweep)](recent: dict[int, Ended], any_id: int, ended: Ended) -> None:
    recent[any_id] = ended
    if len(recent) > RECENT_JOBS:
        del recent[next(iter(recent))]
