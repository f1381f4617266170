"""What the daemon writes down for reports and timelines."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from gpuq.daemon.configuration import Configuration
from gpuq.daemon.directory import is_placeholder
from gpuq.daemon.inspection import watched_s
from gpuq.daemon.journal import Journal
from gpuq.daemon.run import Run
from gpuq.host.attribution import Survey
from gpuq.models.accounting import NOTHING, Totals, Use
from gpuq.models.job import Job
from gpuq.models.timeline import KEPT_PULSES, PULSE_EVERY_S, Pulse, Stint, pulse_of
from gpuq.scheduler.fairshare import shares
from gpuq.store.history import TIERS

# What samples add is stored this often, so that sampling does not keep the disk busy.
SAVE_EVERY_S = 60
# Jobs shorter than this, and no further apart than the gap, make one stint: a sweep is a bar, not confetti.
SHORT_S, STINT_GAP_S = 600, 60
KEEP_STINTS_S, MAX_STINTS = 8 * 86400, 10_000
# Containers can bring any number of uids, and each name is a row in every copy of the totals.
MAX_PEOPLE, OTHERS = 500, "(others)"


class Chronicle:
    def __init__(self, journal: Journal, configuration: Configuration) -> None:
        self._journal, self._configuration = journal, configuration
        history = journal.store.history
        self._accounts = history.accounts()
        self._stints = {stint.key: stint for stint in history.stints()}  # the least recently changed first
        self._copied_at = history.last_copied()
        self._extendable: dict[tuple[int, str, bool], str] = {}  # by card, user and whether in the queue
        self._unsaved_users: set[str] = set()
        self._unsaved_stints: set[str] = set()
        self._highest: dict[str, Use] = {}
        self._sampled_at = self._saved_at = time.monotonic()
        self.pulses: deque[Pulse] = deque(maxlen=KEPT_PULSES)

    def note_sample(self, survey: Survey, runs: Sequence[Run]) -> None:
        now, tick = time.time(), time.monotonic()
        seconds, self._sampled_at = watched_s(tick - self._sampled_at, self._configuration), tick
        self.copy_totals(runs, now)
        self._note_idleness(runs, seconds, now)
        if not survey.reading.problem:
            self._note_outsiders(survey, seconds, now)
        if not self.pulses or abs(now - self.pulses[-1].at) >= PULSE_EVERY_S:
            self.pulses.append(pulse_of(now, [(gpu.util, gpu.used_mib) for gpu in survey.reading.gpus]))
        if tick - self._saved_at >= SAVE_EVERY_S:
            self.save()

    def note_attempt(self, job: Job) -> None:
        """Its last attempt has just ended. This is on the way from one job's end to the next one's start."""
        assert job.attempt.ended_at
        self._charge(job.account.name, Use.of_attempt(job, job.attempt.ended_at))
        for stint in _stints_of(job, job.attempt.ended_at):
            self._add_stint(stint, joins=stint.end - stint.start < SHORT_S)
        self.save()

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self._unsaved_users or self._unsaved_stints:
            changes = self._journal.changes.history
            changes.accounts |= {user: self._accounts[user] for user in self._unsaved_users}
            changes.stints |= {key: self._stints.get(key) for key in self._unsaved_stints}
            self._unsaved_users, self._unsaved_stints = set(), set()

    def copy_totals(self, runs: Sequence[Run], now: float) -> None:
        """If it is time to: a report starts from one of these copies."""
        copied_at = self._copied_at
        if due := [tier for tier in TIERS if now // tier.every_s != copied_at.get(tier, 0) // tier.every_s]:
            totals = self.totals(runs, now)
            self._journal.changes.history.totals += [(tier, totals) for tier in due]
            copied_at |= dict.fromkeys(due, now)
            self.save()

    def totals(self, runs: Sequence[Run], now: float) -> Totals:
        people = dict(self._accounts)
        for run in runs:
            job = run.job.with_attempt(run.job.attempt.but(usage=run.brief.usage))
            user = self._payer(job.account.name)
            people[user] = people.get(user, NOTHING).plus(Use.of_attempt(job, now))
        # A job ends a moment before the daemon learns of it, and Prometheus reads any fall as a reset.
        self._highest = {user: use.at_least(self._highest.get(user, NOTHING)) for user, use in people.items()}
        return Totals(at=now, people=self._highest)

    def stints(self, runs: Sequence[Run], since: float, now: float) -> list[Stint]:
        running = [stint for run in runs for stint in _stints_of(run.job, now)]
        return [stint for stint in self._stints.values() if stint.end > since] + running

    async def forget_old(self, before: float) -> None:
        now = time.time()
        oldest = max(before, now - KEEP_STINTS_S)
        for key in [key for key, stint in self._stints.items() if stint.end < oldest]:
            self._remove_stint(key)
        self.save()
        await self._journal.between_commits(lambda store: store.history.prune(before, now))

    def _payer(self, user: str) -> str:
        return user if user in self._accounts or len(self._accounts) < MAX_PEOPLE else OTHERS

    def _charge(self, user: str, use: Use) -> None:
        user = self._payer(user)
        self._accounts[user] = self._accounts.get(user, NOTHING).plus(use)
        self._unsaved_users.add(user)

    def _note_idleness(self, runs: Sequence[Run], seconds: float, now: float) -> None:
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

    def _note_outsiders(self, survey: Survey, seconds: float, now: float) -> None:
        harmless = self._configuration.settings.scheduling.idle_outsider_percent / 100
        for card in survey.cards:
            for user, share in shares([card], ()).items():
                if is_placeholder(user):  # it would stay in reports as a person of its own
                    continue
                theirs = [outsider for outsider in card.outsiders if outsider.user == user]
                # A desktop stands in nobody's way, and would be charged day and night.
                if share >= harmless or any(outsider.util for outsider in theirs):
                    self._charge(user, Use(outside_s=min(1, share) * seconds))
                    what = max(theirs, key=lambda outsider: outsider.mib).what
                    self._add_stint(Stint(card.index, user, now - seconds, now, 0, None, what), joins=True)

    def _add_stint(self, stint: Stint, joins: bool) -> None:
        if joins:
            place = stint.gpu, stint.user, bool(stint.jobs)
            last = self._stints.get(self._extendable.get(place, ""))
            if last and stint.start - last.end <= STINT_GAP_S:
                self._remove_stint(last.key)
                start, end = min(last.start, stint.start), max(last.end, stint.end)
                stint = last._replace(start=start, end=end, jobs=last.jobs + stint.jobs)
            self._extendable[place] = stint.key
        self._stints[stint.key] = stint
        self._unsaved_stints.add(stint.key)
        if len(self._stints) > MAX_STINTS:
            self._remove_stint(next(iter(self._stints)))

    def _remove_stint(self, key: str) -> None:
        del self._stints[key]
        self._unsaved_stints.add(key)


def _stints_of(job: Job, end: float) -> Iterator[Stint]:
    for index in job.attempt.gpus:
        yield Stint(index, job.account.name, job.attempt.started_at, end, 1, job.id, job.name)
