"""The jobs and sweeps that have not ended, in memory. Every change to a record goes through here."""

import hashlib
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import replace
from itertools import islice

from gpuq.daemon.journal import Journal
from gpuq.daemon.scheduler_inputs import as_waiting
from gpuq.host.accounts import group_names
from gpuq.models.job import ANY_HOST, UNPOSTED, Job, Result
from gpuq.models.request import Account, Grid
from gpuq.models.states import Reason, State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.backlog import Backlog
from gpuq.store.records import RECENT_JOBS, Saved


class Dependencies:
    def __init__(self) -> None:
        self._unmet: dict[int, set[int]] = {}
        self._dependents: dict[int, dict[int, bool]] = defaultdict(dict)  # and whether each needs success

    def add(self, dependent: int, job: Job, is_open: Callable[[int], bool]) -> None:
        """An end and what it does to dependents are stored together, so whatever has ended is met."""
        for needed, on_success in (dict.fromkeys(job.after_any, False) | dict.fromkeys(job.after, True)).items():
            if is_open(needed):
                self._unmet.setdefault(dependent, set()).add(needed)
                self._dependents[needed][dependent] = on_success

    def unmet(self, dependent: int) -> Collection[int]:
        return self._unmet.get(dependent, ())

    def end(self, ended: int, succeeded: bool) -> tuple[list[int], list[int]]:
        """The dependents that are now free to start, and those that never will be."""
        for needed in self._unmet.pop(ended, ()):
            self._dependents[needed].pop(ended)
        freed, doomed = [], []
        for dependent, on_success in self._dependents.pop(ended, {}).items():
            self._unmet[dependent].remove(ended)
            if on_success and not succeeded:
                doomed.append(dependent)
            elif not self._unmet[dependent]:
                freed.append(dependent)
        return freed, doomed


def environment_key(uid: int, text: bytes) -> str:
    """By user, so that nobody can test a guess at another's. The size is there for the queue's limit."""
    return f"{uid}-{hashlib.sha256(text).hexdigest()[:32]}-{len(text)}"


def job_bytes(job: Job, grid: Grid | None = None) -> int:
    """Of the parts whose size the submitter chooses."""
    command = job.command
    lists = [command.argv, (command.folder, command.log_folder, command.output or ""), job.variables.values()]
    lists.append([*(file.path for file in command.watched), command.snapshot or ""])
    if command.script:
        lists.append([command.script.path])
    if batch := command.batch:
        lists += [[batch.error or ""], batch.variables.keys(), batch.variables.values()]
    if grid:
        lists += [*grid.parameters.values(), *grid.commands]
    return sum(len(word) + 8 for words in lists for word in words) + 8 * len(job.after + job.after_any)


class QueueCounters:
    def __init__(self) -> None:
        self.states: Counter[tuple[str, State]] = Counter()  # by user
        self._stubs: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.environments: Counter[str] = Counter()  # holds only those in use

    def count(self, job: Job, change: int) -> None:
        if job.away:
            self._stubs[job.account.name] += change
        else:
            self.states[job.account.name, job.state] += change

    def hold(self, job: Job, change: int, grid: Grid | None = None) -> None:
        size = job_bytes(job, grid)
        before = self.environments[job.environment]
        if before + change:
            self.environments[job.environment] = before + change
        else:
            del self.environments[job.environment]
        if not (before and before + change):
            size += int(job.environment.rpartition("-")[2])
        self.bytes[job.account.name] += change * size

    def waiting(self, user: str) -> int:
        return self.states[user, State.QUEUED] + self.states[user, State.HELD] + self._stubs[user]

    def totals(self, user: str | None) -> dict[State, int]:
        totals: Counter[State] = Counter()
        for (owner, state), number in self.states.items():
            if user in (None, owner) and not state.ended:
                totals[state] += number
        return dict(+totals)


# This many of a sweep's waiting members have records at a time.
WINDOW = 32


class JobTable:
    def __init__(self, journal: Journal, saved: Saved, on_change: Callable[[int], None]) -> None:
        self._journal = journal
        self._on_change = on_change
        self.jobs = {job.id: job for job in saved.jobs}
        self.sweeps = {sweep.id: sweep for sweep, _ in saved.sweeps}
        self.grids = {sweep.id: grid for sweep, grid in saved.sweeps}
        self.members: dict[int, set[int]] = defaultdict(set)  # of each sweep: those in `jobs`
        self.singles: dict[str, dict[int, None]] = defaultdict(dict)  # by user: waiting, and in no sweep
        self.accounts: Counter[Account] = Counter()  # how many of `jobs` each has
        self.waiting_attached: dict[int, Job] = {}
        self.leaving: dict[int, Job] = {}  # free to start, and due to be put in the shared queue
        self.stubs: dict[int, Job] = {}
        self.recent_jobs = {job.id: job for job in saved.recent if not job.sweep and not job.away}
        self.recent_sweeps = {sweep.id: sweep for sweep in saved.recent_sweeps}
        self.backlog = Backlog()
        self.counters = QueueCounters()
        self.dependencies = Dependencies()
        self._ended: deque[tuple[int, State]] = deque()
        for sweep, grid in saved.sweeps:
            self._open(sweep.id, sweep.template, grid)
            self.counters.count(sweep.template, sweep.unmade)
        for job in saved.jobs:
            self._open(job.id, job)
            self._index(job)

    def is_open(self, any_id: int) -> bool:
        return any_id in self.jobs or any_id in self.sweeps

    def has(self, job_id: int) -> bool:
        """Whether the job is open, and this host's own."""
        return job_id in self.jobs and job_id not in self.stubs

    def put(self, job: Job) -> None:
        old = self.jobs.get(job.id)
        changes = self._journal.changes.jobs
        changes[job.id] = changes.get(job.id, (old,))[0], job
        if old:
            self._unindex(old)
        # A job that replaces its stub can differ from it in anything, and an owner can get a name late.
        if old and ((old.away and not job.away) or old.account.name != job.account.name):
            self.counters.hold(job, 1)
            self.counters.hold(old, -1)
        elif not old:
            self._open(job.id, job)
        self.jobs[job.id] = job
        if job.ended_at:
            self._close(job)
        else:
            self._index(job)
        self._on_change(job.id)
        if job.sweep:
            self._on_change(job.sweep)

    def add_sweep(self, sweep: Sweep, grid: Grid) -> None:
        self.grids[sweep.id] = self._journal.changes.grids[sweep.id] = grid
        self._open(sweep.id, sweep.template, grid)
        self.put_sweep(sweep)
        self.fill(sweep.id)

    def put_sweep(self, sweep: Sweep) -> None:
        if old := self.sweeps.get(sweep.id):
            self.counters.count(old.template, -old.unmade)
            if old.template.account.name != sweep.template.account.name:
                self.counters.hold(sweep.template, 1, self.grids[sweep.id])
                self.counters.hold(old.template, -1, self.grids[sweep.id])
        self.counters.count(sweep.template, sweep.unmade)
        self.sweeps[sweep.id] = sweep
        if result := sweep.result:
            sweep = sweep.but(ended_at=time.time())
            del self.sweeps[sweep.id]
            self.members.pop(sweep.id, None)
            self.counters.hold(sweep.template, -1, self.grids.pop(sweep.id))
            _remember(self.recent_sweeps, sweep.id, sweep)
            self._tell_dependents(sweep.id, result)
        self._journal.changes.sweeps[sweep.id] = sweep
        self._on_change(sweep.id)

    def fill(self, sweep_id: int) -> None:
        """Makes records for the members whose turn is near."""
        sweep = self.sweeps.get(sweep_id)
        if not sweep or not sweep.unmade or sweep.template.state.ended:
            return
        alike = (job_id for job_id in self.members[sweep_id] if state_of(self.jobs[job_id]) is sweep.template.state)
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

    def members_of(self, sweep_id: int) -> list[Job]:
        return [self.jobs[job_id] for job_id in sorted(self.members.get(sweep_id, ()))]

    def unmade(self, job_id: int) -> Job | None:
        """A member of an open sweep that has no record of its own."""
        for sweep in self.sweeps.values():
            if job_id in sweep.member_ids and not sweep.has_record(job_id):
                return sweep.member(self.grids[sweep.id], job_id)
        return None

    def single_out(self, ids: Iterable[int]) -> None:
        """Gives records ahead of their turn to those that are waiting members with none."""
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
        for job_id in sorted(self.members.get(any_id, [any_id])):
            if (job := self.jobs.get(job_id)) and job.state.waiting and not job.away:
                self.put(job.ended_as(result, now))

    def regroup(self, uids: Container[int]) -> None:
        """The names of these users' groups may have changed, and the backlog holds copies of them."""
        for job in self.jobs.values():
            waiting = self.backlog.get(job.id) if job.account.uid in uids and not job.away else None
            if waiting and waiting.groups != (groups := group_names(job.account)):
                self.backlog.add(replace(waiting, groups=groups))

    def store_again(self) -> None:
        """After Redis has lost its latest writes."""
        changes = self._journal.changes
        changes.jobs |= {job.id: (None, job) for job in (*self.recent_jobs.values(), *self.jobs.values())}
        changes.environments |= self._journal.environments
        changes.sweeps |= self.sweeps
        changes.grids |= self.grids

    def _open(self, any_id: int, job: Job, grid: Grid | None = None) -> None:
        self.counters.hold(job, 1, grid)
        # A job is posted only once these are met.
        if (job.after or job.after_any) and not (job.route and job.route.number):
            self.dependencies.add(any_id, job, self.is_open)
        if job.sweep in self.sweeps:
            self.members[job.sweep].add(job.id)

    def _index(self, job: Job) -> None:
        self.counters.count(job, 1)
        self.accounts[job.account] += 1
        if job.away:
            self.stubs[job.id] = job
            return
        if job.state.waiting and not job.sweep:
            self.singles[job.account.name][job.id] = None
        if job.state.waiting and job.holder:
            self.waiting_attached[job.id] = job
        if job.state is State.QUEUED and not self.dependencies.unmet(job.id):
            if job.roams:
                self.leaving[job.id] = job
            else:
                self.backlog.add(as_waiting(job, self.sweeps.get(job.sweep or 0)))

    def _unindex(self, job: Job) -> None:
        self.counters.count(job, -1)
        self.accounts[job.account] -= 1
        self.singles[job.account.name].pop(job.id, None)
        for index in (self.waiting_attached, self.leaving, self.stubs):
            index.pop(job.id, None)
        self.backlog.remove(job.id)

    def _close(self, job: Job) -> None:
        del self.jobs[job.id]
        self.counters.hold(job, -1)
        if sweep := self.sweeps.get(job.sweep or 0):
            self.members[sweep.id].discard(job.id)
            self.put_sweep(sweep.but(ended=sweep.ended | {job.state: sweep.ended.get(job.state, 0) + 1}))
        elif not job.sweep and not job.away:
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
                if sweep := self.sweeps.get(dependent):
                    self.put_sweep(sweep.but(template=sweep.template.but(queued_at=time.time())))
                elif job := self.jobs.get(dependent):
                    self.put(job.but(queued_at=time.time()))
            self._ended.popleft()


def state_of(job: Job) -> State:
    """A stub's own state stays queued. A host takes a job only to start it, so it counts as running then."""
    return job.state if job.away in (None, ANY_HOST, UNPOSTED) else State.RUNNING


def never_runs(needed: int, state: State) -> Result:
    ending = "failed" if state is State.FAILED else "was cancelled"
    message = f"it was to run after job {needed}, which {ending}"
    return Result(state=State.CANCELLED, reason=Reason.DEPENDENCY, message=message)


def _remember[Ended: (Job, Sweep)](recent: dict[int, Ended], any_id: int, ended: Ended) -> None:
    recent[any_id] = ended
    if len(recent) > RECENT_JOBS:
        del recent[next(iter(recent))]
