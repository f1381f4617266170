"""Records each user's GPU use, for reports and timelines."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from gpuq.daemon.configuration import Configuration
from gpuq.daemon.directory import is_placeholder
from gpuq.daemon.inspection import watched_s
from gpuq.daemon.journal import Journal
from gpuq.daemon.run import CLOCK_TOLERANCE_S, RunningAttempt
from gpuq.execution.attempt_files import Stage
from gpuq.host.attribution import Attribution
from gpuq.models.accounting import NOTHING, Totals, Use
from gpuq.models.job import Job
from gpuq.models.timeline import (
    GPU_SAMPLE_EVERY_S,
    KEPT_GPU_SAMPLES,
    PAUSED,
    STRAY,
    AllocationInterval,
    AllocationIntervals,
    GpuSample,
    gpu_sample_of,
)
from gpuq.scheduler.fairshare import shares
from gpuq.store.accounting import TIERS
from gpuq.store.records import Store

# Totals are stored this often, so that sampling does not keep the disk busy.
SAVE_EVERY_S = 60
# What is seen again within this long has been there all the while. An idle daemon samples every five seconds.
INTERVAL_GAP_S = 12
# Memory can be without an owner for a moment, as a process comes or goes.
OWNERLESS_AFTER_S = 1
UNKNOWN_OWNER = "(unknown)"
STORE_WITHIN_S = 1
# Containers can bring any number of uids, and each name is a row in every copy of the totals.
MAX_PEOPLE, OTHERS = 500, "(others)"


class Accounting:
    def __init__(self, journal: Journal, configuration: Configuration) -> None:
        self._journal, self._configuration = journal, configuration
        history = journal.store.history
        history.upgrade()
        self._accounts = history.accounts()
        self._copied_at = history.last_copied()
        self._unsaved_users: set[str] = set()
        # Intervals that samples may still extend, as they are now and as they were stored.
        self._open: dict[Hashable, AllocationInterval] = {}
        self._stored: dict[Hashable, AllocationInterval] = {}
        self._ownerless_since: dict[int, float] = {}  # by card, on the monotonic clock
        self._published = history.published()
        self._highest = self._published.people
        self._sampled_at = self._saved_at = time.monotonic()
        self.gpu_samples: deque[GpuSample] = deque(maxlen=KEPT_GPU_SAMPLES)

    def note_sample(self, attribution: Attribution, runs: Sequence[RunningAttempt], steady_time: float) -> None:
        now, tick = time.time(), time.monotonic()
        seconds, self._sampled_at = watched_s(tick - self._sampled_at, self._configuration), tick
        if now > steady_time - CLOCK_TOLERANCE_S:  # today's totals under an earlier date would falsify reports
            self.copy_totals(runs, now)
        self._note_idleness(runs, seconds, now)
        for job in (run.job for run in runs if run.paused):
            for index in job.attempt.gpus:
                self._extend(_interval_of(job, index, now - seconds, now)._replace(kind=PAUSED))
        if not attribution.reading.problem:
            self._note_outsiders(attribution, seconds, now, tick)
            self._note_strays(attribution, runs, seconds, now)
        if not self.gpu_samples or abs(now - self.gpu_samples[-1].at) >= GPU_SAMPLE_EVERY_S:
            self.gpu_samples.append(gpu_sample_of(now, [(gpu.util, gpu.used_mib) for gpu in attribution.reading.gpus]))
        if tick - self._saved_at >= SAVE_EVERY_S:
            self.save()

    def note_attempt(self, job: Job) -> None:
        """Charges an attempt that has just ended. This delays the next job's start, so it must be quick."""
        assert job.attempt.ended_at
        self._charge(job.account.name, Use.of_attempt(job, job.attempt.ended_at))
        if not (job.attempt.result and job.attempt.result.again == "wait"):  # then nothing ran
            self._journal.changes.history.intervals |= dict.fromkeys(_intervals_of(job, job.attempt.ended_at), True)
        self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self._unsaved_users:
            self._journal.changes.history.accounts |= {user: self._accounts[user] for user in self._unsaved_users}
            self._unsaved_users = set()
        for key, interval in list(self._open.items()):
            self._store(key)
            if abs(time.time() - interval.end) > 2 * INTERVAL_GAP_S + self._configuration.settings.host.sample_every_s:
                del self._open[key], self._stored[key]

    def copy_totals(self, runs: Sequence[RunningAttempt], now: float) -> None:
        """Stores a copy of the totals when one is due. A report is the difference from such a copy."""
        copied_at = self._copied_at
        if due := [tier for tier in TIERS if now // tier.every_s != copied_at.get(tier, 0) // tier.every_s]:
            totals = self.totals(runs, now)
            self._journal.changes.history.totals += [(tier, totals) for tier in due]
            copied_at |= dict.fromkeys(due, now)
            self.save()

    def totals(self, runs: Sequence[RunningAttempt], now: float) -> Totals:
        people = dict(self._accounts)
        for run in runs:
            job = run.timed_job
            job = job.with_attempt(job.attempt.but(usage=run.control.usage))
            user = self._payer(job.account.name)
            people[user] = people.get(user, NOTHING).plus(Use.of_attempt(job, now))
        # A job ends a moment before the daemon learns of it, and Prometheus reads any fall as a reset.
        self._highest = {user: use.at_least(self._highest.get(user, NOTHING)) for user, use in people.items()}
        return Totals(at=now, people=self._highest)

    async def published_totals(self, runs: Sequence[RunningAttempt]) -> Totals:
        """Only totals that are on disk, so that those of the next daemon are no lower, however this one ends."""
        totals = self.totals(runs, time.time())
        if totals.people != self._published.people:
            self.save()
            self._journal.changes.history.published = totals
            self._journal.after_commit(lambda: setattr(self, "_published", totals))
            if not self._journal.problem:
                await self._journal.synced(STORE_WITHIN_S)
        return self._published

    async def intervals(self, runs: Sequence[RunningAttempt], since: float, until: float) -> AllocationIntervals:
        now = time.time()
        running = [each for run in runs for each in _intervals_of(run.job, now) if each.start < until and now > since]
        self.save()
        await self._journal.synced(STORE_WITHIN_S)

        def read(store: Store) -> AllocationIntervals:
            stored, counted = store.history.intervals(since, until)
            # An attempt may have ended, and been stored, in the meantime.
            ended = {(each.first_job, each.start) for each in stored if not each.kind}
            stored += (each for each in running if (each.first_job, each.start) not in ended)
            found = AllocationIntervals.bundled(stored, counted, since, until)
            ids = {each.first_job for each in found.intervals if each.first_job}
            return found.model_copy(update={"pruned": tuple(ids - store.in_history(list(ids)))})

        return await self._journal.read(read)

    async def forget_old(self, before: float, now: float | None = None) -> None:
        await self._journal.between_commits(lambda store: store.history.prune(before, now or time.time()))

    def _payer(self, user: str) -> str:
        return user if user in self._accounts or len(self._accounts) < MAX_PEOPLE else OTHERS

    def _charge(self, user: str, use: Use) -> None:
        user = self._payer(user)
        self._accounts[user] = self._accounts.get(user, NOTHING).plus(use)
        self._unsaved_users.add(user)

    def _note_idleness(self, runs: Sequence[RunningAttempt], seconds: float, now: float) -> None:
        idle_s: dict[str, float] = defaultdict(float)
        unmeasured_s: dict[str, float] = defaultdict(float)
        for run in runs:
            attempt = run.job.attempt
            # One that has failed stays here until a new reading says who was to blame, but it is charged no longer.
            charged = not run.paused and run.claim.stage not in (Stage.FAILING, Stage.ENDED)
            for index in attempt.gpus if charged else ():
                util = share.util if (share := run.shares.get(index)) else None
                if not util:
                    held_s = min(seconds, attempt.seconds(now)) * attempt.share / len(attempt.gpus)
                    (unmeasured_s if util is None else idle_s)[run.job.account.name] += held_s
        for user in {*idle_s, *unmeasured_s}:
            self._charge(user, Use(idle_s=idle_s[user], unmeasured_s=unmeasured_s[user]))

    def _note_outsiders(self, attribution: Attribution, seconds: float, now: float, tick: float) -> None:
        harmless = self._configuration.settings.scheduling.idle_outsider_percent / 100
        self._ownerless_since = {
            card.index: self._ownerless_since.get(card.index, tick)
            for card in attribution.cards
            if any(outsider.user is None for outsider in card.outsiders)
        }
        for card in attribution.cards:
            outsiders = card.outsiders
            if tick - self._ownerless_since.get(card.index, tick) >= OWNERLESS_AFTER_S:
                outsiders = tuple(replace(each, user=each.user or UNKNOWN_OWNER) for each in outsiders)
            for user, share in shares([replace(card, outsiders=outsiders)], ()).items():
                theirs = [outsider for outsider in outsiders if outsider.user == user]
                # A desktop stands in nobody's way, and would be charged day and night.
                # A placeholder would stay in reports as a person of its own.
                if (share >= harmless or any(outsider.util for outsider in theirs)) and not is_placeholder(user):
                    self._charge(user, Use(outside_s=min(1, share) * seconds))
                    for outsider in theirs:
                        interval = AllocationInterval(card.index, user, now - seconds, now, 0, None, outsider.what)
                        self._extend(interval, outsider.pid)

    def _note_strays(
        self, attribution: Attribution, runs: Sequence[RunningAttempt], seconds: float, now: float
    ) -> None:
        """A job's use of a card that it was not given is use outside the queue."""
        for run in runs:
            job = run.job
            for index in run.shares.keys() - job.attempt.gpus:
                share = run.shares[index]
                capacity_mib = next(card.capacity_mib for card in attribution.cards if card.index == index)
                part = max((share.mib or 0) / (capacity_mib or 1), (share.util or 0) / 100)
                self._charge(job.account.name, Use(outside_s=min(1, part) * seconds))
                start = max(now - seconds, job.attempt.started_at)
                self._extend(_interval_of(job, index, start, now)._replace(kind=STRAY))

    def _extend(self, interval: AllocationInterval, pid: int | None = None) -> None:
        """Joins the interval to the last one of the same job or process, unless there was a break."""
        key = interval._replace(start=0, end=0), pid
        if last := self._open.get(key):
            if abs(interval.start - last.end) <= INTERVAL_GAP_S:
                interval = interval._replace(start=min(last.start, interval.start))
            else:
                self._store(key)
                del self._stored[key]
        self._open[key] = interval

    def _store(self, key: Hashable) -> None:
        interval, stored = self._open[key], self._stored.get(key)
        if interval != stored:
            self._journal.changes.history.intervals |= ({stored: False} if stored else {}) | {interval: True}
            self._stored[key] = interval


def _intervals_of(job: Job, end: float) -> Iterator[AllocationInterval]:
    return (_interval_of(job, index, job.attempt.started_at, end) for index in job.attempt.gpus)


def _interval_of(job: Job, gpu: int, start: float, end: float) -> AllocationInterval:
    several = len(job.attempts) > 1 or bool(job.attempt.result and job.attempt.result.again)
    return AllocationInterval(gpu, job.account.name, start, end, 1, job.id, job.name, job.attempt_number * several)
