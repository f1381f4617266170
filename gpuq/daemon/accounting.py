"""Records each user's GPU use, for reports and timelines."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from gpuq.daemon.configuration import Configuration
from gpuq.daemon.directory import is_placeholder
from gpuq.daemon.inspection import watched_s
from gpuq.daemon.journal import Journal
from gpuq.daemon.run import CLOCK_TOLERANCE_S, RunningAttempt
from gpuq.host.attribution import Attribution
from gpuq.models.accounting import NOTHING, Totals, Use
from gpuq.models.job import Job
from gpuq.models.timeline import GPU_SAMPLE_EVERY_S, KEPT_GPU_SAMPLES, AllocationInterval, GpuSample, gpu_sample_of
from gpuq.scheduler.fairshare import shares
from gpuq.store.records import TIERS

# Totals are stored this often, so that sampling does not keep the disk busy.
SAVE_EVERY_S = 60
# Jobs shorter than this, and no further apart than the gap, are joined, so that a sweep is one bar in a timeline.
SHORT_S, INTERVAL_GAP_S = 600, 60
KEEP_INTERVALS_S, MAX_INTERVALS = 8 * 86400, 10_000
# Containers can bring any number of uids, and each name is a row in every copy of the totals.
MAX_PEOPLE, OTHERS = 500, "(others)"


class Accounting:
    def __init__(self, journal: Journal, configuration: Configuration) -> None:
        self._journal, self._configuration = journal, configuration
        history = journal.store.history
        self._accounts = history.accounts()
        self._intervals = {each.key: each for each in history.intervals()}  # the least recently changed first
        self._copied_at = history.last_copied()
        self._extendable: dict[tuple[int, str, bool], str] = {}  # by card, user and whether in the queue
        self._unsaved_users: set[str] = set()
        self._unsaved_intervals: set[str] = set()
        self._highest: dict[str, Use] = {}
        self._sampled_at = self._saved_at = time.monotonic()
        self.gpu_samples: deque[GpuSample] = deque(maxlen=KEPT_GPU_SAMPLES)

    def note_sample(self, attribution: Attribution, runs: Sequence[RunningAttempt], steady_time: float) -> None:
        now, tick = time.time(), time.monotonic()
        seconds, self._sampled_at = watched_s(tick - self._sampled_at, self._configuration), tick
        if now > steady_time - CLOCK_TOLERANCE_S:  # today's totals under an earlier date would falsify reports
            self.copy_totals(runs, now)
        self._note_idleness(runs, seconds, now)
        if not attribution.reading.problem:
            self._note_outsiders(attribution, seconds, now)
        if not self.gpu_samples or abs(now - self.gpu_samples[-1].at) >= GPU_SAMPLE_EVERY_S:
            self.gpu_samples.append(gpu_sample_of(now, [(gpu.util, gpu.used_mib) for gpu in attribution.reading.gpus]))
        if tick - self._saved_at >= SAVE_EVERY_S:
            self.save()

    def note_attempt(self, job: Job) -> None:
        """Charges an attempt that has just ended. This delays the next job's start, so it must be quick."""
        assert job.attempt.ended_at
        self._charge(job.account.name, Use.of_attempt(job, job.attempt.ended_at))
        for interval in _intervals_of(job, job.attempt.ended_at):
            self._add_interval(interval, joins=interval.end - interval.start < SHORT_S)
        self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self._unsaved_users or self._unsaved_intervals:
            changes = self._journal.changes.history
            changes.accounts |= {user: self._accounts[user] for user in self._unsaved_users}
            changes.intervals |= {key: self._intervals.get(key) for key in self._unsaved_intervals}
            self._unsaved_users, self._unsaved_intervals = set(), set()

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

    def intervals(self, runs: Sequence[RunningAttempt], since: float, now: float) -> list[AllocationInterval]:
        running = [interval for run in runs for interval in _intervals_of(run.job, now)]
        return [interval for interval in self._intervals.values() if interval.end > since] + running

    def forget_after(self, moment: float) -> None:
        for key in [key for key, interval in self._intervals.items() if interval.end > moment]:
            self._remove_interval(key)

    async def forget_old(self, before: float, now: float | None = None) -> None:
        now = now or time.time()
        oldest = max(before, now - KEEP_INTERVALS_S)
        for key in [key for key, interval in self._intervals.items() if interval.end < oldest]:
            self._remove_interval(key)
        self.save()
        await self._journal.between_commits(lambda store: store.history.prune(before, now))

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
            for index in attempt.gpus:
                util = share.util if (share := run.shares.get(index)) else None
                if not util:
                    held_s = min(seconds, attempt.seconds(now)) * attempt.share / len(attempt.gpus)
                    (unmeasured_s if util is None else idle_s)[run.job.account.name] += held_s
        for user in {*idle_s, *unmeasured_s}:
            self._charge(user, Use(idle_s=idle_s[user], unmeasured_s=unmeasured_s[user]))

    def _note_outsiders(self, attribution: Attribution, seconds: float, now: float) -> None:
        harmless = self._configuration.settings.scheduling.idle_outsider_percent / 100
        for card in attribution.cards:
            for user, share in shares([card], ()).items():
                if is_placeholder(user):  # it would stay in reports as a person of its own
                    continue
                theirs = [outsider for outsider in card.outsiders if outsider.user == user]
                # A desktop stands in nobody's way, and would be charged day and night.
                if share >= harmless or any(outsider.util for outsider in theirs):
                    self._charge(user, Use(outside_s=min(1, share) * seconds))
                    what = max(theirs, key=lambda outsider: outsider.mib).what
                    self._add_interval(
                        AllocationInterval(card.index, user, now - seconds, now, 0, None, what), joins=True
                    )

    def _add_interval(self, interval: AllocationInterval, joins: bool) -> None:
        if joins:
            place = interval.gpu, interval.user, bool(interval.jobs)
            last = self._intervals.get(self._extendable.get(place, ""))
            if last and max(interval.start - last.end, last.start - interval.end) <= INTERVAL_GAP_S:
                self._remove_interval(last.key)
                start, end = min(last.start, interval.start), max(last.end, interval.end)
                interval = last._replace(start=start, end=end, jobs=last.jobs + interval.jobs)
            self._extendable[place] = interval.key
        self._intervals[interval.key] = interval
        self._unsaved_intervals.add(interval.key)
        if len(self._intervals) > MAX_INTERVALS:
            self._remove_interval(next(iter(self._intervals)))

    def _remove_interval(self, key: str) -> None:
        del self._intervals[key]
        self._unsaved_intervals.add(key)


def _intervals_of(job: Job, end: float) -> Iterator[AllocationInterval]:
    for index in job.attempt.gpus:
        yield AllocationInterval(index, job.account.name, job.attempt.started_at, end, 1, job.id, job.name)
