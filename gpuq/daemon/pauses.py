"""Carries out pauses: gives the order, sees the job stop, measures what it still holds, and counts the time.

Who pauses for whom is the scheduler's choice. A pause's state is in the control file, so a later daemon carries on.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuq.caps.pauses import Order, PauseReport, read_pause_reports, remove_order, uncounted_s, write_order
from gpuq.daemon.attempts import Attempts
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.run import RunningAttempt
from gpuq.models.attempt_files import RELEASED, Pausing
from gpuq.units import MIB, format_duration

# A job must have been at a safe point this recently, and gets as long to reach the next.
PATIENCE_S = 30
PASSED_OVER_S = 600
# Longer than a restart of the daemon, and than most guests take to claim their memory.
LEASE_S = 120
POLL_S = 0.02
# A job that is being stopped gets its signal before it is woken, or it would begin another step.
SIGNAL_FIRST_S = 1


class Pauses:
    def __init__(self, folder: Path, attempts: Attempts, monitor: Monitor, configuration: Configuration) -> None:
        self._attempts, self._monitor, self._configuration = attempts, monitor, configuration
        self._timer: asyncio.TimerHandle | None = None
        self._folder = folder

    def recover(self) -> None:
        """Takes over from an earlier daemon."""
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o711)
        in_use = {run.launch.pause_file for run in self._attempts.all if run.control.pausing}
        for path in {str(path) for path in self._folder.iterdir()} - in_use:
            remove_order(path)

    def ask(self, run: RunningAttempt, for_job: int | None, by: str | None = None) -> None:
        """`for_job` is None for a pause by hand, and `by` then names an administrator who is not the owner."""
        self._count(run)
        now, before = time.monotonic(), run.control.pausing
        if not before or before.resumed:
            before = Pausing(began_s=now, asked_s=now)
        self._attempts.tell(run, pausing=before.but(for_job=for_job, by=by))
        self._follow(run)

    def resume(self, run: RunningAttempt) -> None:
        """From now on its whole reservation is the job's again. The hook goes on once it finds the memory free."""
        if pausing := run.control.pausing:
            self._attempts.tell(run, pausing=pausing.but(resumed=True))
            self._follow(run)

    def release(self, run: RunningAttempt) -> None:
        """Ends a pause by hand. Short jobs may be in its room, so it is the scheduler that resumes it."""
        self._count(run)
        if (pausing := run.control.pausing) and not pausing.resumed:
            self._attempts.tell(run, pausing=pausing.but(for_job=RELEASED, by=None))

    def obstacle(self, run: RunningAttempt) -> str | None:
        """Why the job cannot pause now, whatever its options say."""
        if not run.launch.pause_file or not run.understands("pausing"):
            return "it started before gpuq was upgraded"
        if run.stopping:
            return "it is being stopped"
        if not run.job.attempt.gpus:
            return "it has no GPU"
        if any(card not in run.shares or run.shares[card].mib is None for card in run.job.attempt.gpus):
            return "the driver has not told its memory from that of others"
        pids, reports = self._processes(run)
        lately_s = time.monotonic() - PATIENCE_S
        ready = [each for each in reports.values() if each.stopped or max(each.seen_s, each.woke_s) > lately_s]
        if not ready or len(ready) < len(pids):
            who = "not all of its processes on a GPU have" if ready else "it has not"
            return f"{who} made a PyTorch step or loaded a batch in the last {format_duration(PATIENCE_S)}"
        groups = Counter(report.group for report in ready)
        if any(report.group and groups[report.group] != report.ranks for report in ready):
            return "not all of its ranks make steps on this machine's GPUs"
        return None

    def by_hand_left_s(self, run: RunningAttempt) -> float:
        return self._configuration.settings.jobs.max_pause_s - run.control.usage.paused_by_hand_s

    def on_sample(self) -> None:
        for run in self._attempts.all:
            if run.control.pausing:
                run.pause.readings += 1
                self._follow(run)
            run.pause.resting_mib = self._resting_mib(run)

    def renew(self) -> None:
        """For each tick, since samples stop while the driver hangs."""
        for run in self._attempts.all:
            self._follow(run)

    def on_end(self, run: RunningAttempt) -> None:
        if run.launch.pause_file and run.control.pausing:
            remove_order(run.launch.pause_file)
            run.pause.order = None

    def _processes(self, run: RunningAttempt) -> tuple[set[int], dict[int, PauseReport]]:
        """The processes that must stop, and the reports of those that have one."""
        on_gpu = {pid for share in run.shares.values() for pid in share.pids}
        # A job that is not on its GPU yet may still be making steps, and is paused by those.
        pids = on_gpu or {process.id.pid for process in run.processes.members}
        if not pids and run.control.pausing:  # a new daemon has not yet found its processes
            pids = set(run.control.pausing.pids)
        reports = read_pause_reports(run.launch.peaks_folder, run.job.account.uid, pids)
        return on_gpu or set(reports), reports

    def _resting_mib(self, run: RunningAttempt) -> int | None:
        busy = run.control.pausing and run.control.pausing.resumed
        if run.job.resources.no_pause or busy or time.monotonic() < run.pause.passed_over_until or self.obstacle(run):
            return None
        framework, reports = run.control.usage.framework, self._processes(run)[1].values()
        context_mib = (framework and framework.context_mib) or run.launch.context_mib
        estimates = [
            len(run.shares[card].pids) * context_mib + math.ceil(sum(each.kept.get(uuid, 0) for each in reports) / MIB)
            for card, uuid in zip(run.job.attempt.gpus, run.launch.uuids, strict=True)
        ]
        # The estimate misses other libraries' memory, and the last measurement what the job has taken since.
        return max(run.pause.measured_mib, *estimates)

    def _follow(self, run: RunningAttempt) -> None:
        """Brings the order, and what is known of the pause, up to date."""
        if not run.control.pausing:
            return
        # Before the reports are read: see the end of `Pauser._wait`.
        self._give_order(run)
        self._count(run)
        pausing, (pids, reports) = run.control.pausing, self._processes(run)
        stopped = {pid for pid, report in reports.items() if report.stopped}
        if pausing.resumed:
            self._follow_resume(run, pausing, bool(stopped))
        elif stopped and stopped == pids:
            self._follow_stopped(run, pausing, sorted(pids))
        else:
            self._follow_running(run, pausing)

    def _follow_resume(self, run: RunningAttempt, pausing: Pausing, waits: bool) -> None:
        if not waits:
            self.on_end(run)
            self._attempts.tell(run, pausing=None)
        # The job writes its reports itself, so its clock stands still only where something could be in its way.
        elif run.paused != self._has_outsider(run):
            self._attempts.tell(run, pausing=pausing.but(counted_s=None if run.paused else time.monotonic()))

    def _follow_stopped(self, run: RunningAttempt, pausing: Pausing, pids: Sequence[int]) -> None:
        if pausing.counted_s is None:
            run.pause.readings, usage = 0, run.control.usage
            pausing = pausing.but(counted_s=time.monotonic(), pids=tuple(pids))
            self._attempts.tell(run, pausing=pausing, usage=usage.but(pauses=usage.pauses + 1))
        sizes = {card: share.mib for card, share in run.shares.items() if share.mib is not None}
        # The first reading may have begun before it stopped.
        if run.pause.readings < 2:
            self._monitor.wake()
        elif sizes.keys() >= set(run.job.attempt.gpus):
            run.pause.measured_mib = max(sizes.values())
            if sizes != pausing.held_mib:
                self._attempts.save(run, pausing=pausing.but(held_mib=sizes))
        if pausing.for_job is None and not pausing.by and self.by_hand_left_s(run) <= 0:
            most = format_duration(self._configuration.settings.jobs.max_pause_s)
            self._attempts.note(run, f"it was released after {most} of pauses by hand, the most that is allowed here")
            self.release(run)

    def _follow_running(self, run: RunningAttempt, pausing: Pausing) -> None:
        now = time.monotonic()
        if pausing.counted_s is not None:  # it was interrupted, or went on while the daemon was away
            self._attempts.tell(run, pausing=pausing.but(asked_s=now, counted_s=None, held_mib=None))
        elif now - pausing.asked_s > PATIENCE_S:
            run.pause.passed_over_until, run.pause.resting_mib = now + PASSED_OVER_S, None
            if pausing.for_job is None and not run.stopping:
                self._attempts.note(
                    run, f"it was not paused: it reached no safe point in {format_duration(PATIENCE_S)}"
                )
            self.resume(run)
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(POLL_S, self._poll)

    def _poll(self) -> None:
        self._timer = None
        self.renew()

    def _count(self, run: RunningAttempt) -> None:
        pausing, usage, now = run.control.pausing, run.control.usage, time.monotonic()
        if pausing and pausing.counted_s is not None:
            reports = read_pause_reports(run.launch.peaks_folder, run.job.account.uid, pausing.pids)
            seconds = uncounted_s(pausing, reports, now)
            by_hand_s = usage.paused_by_hand_s + seconds * (pausing.for_job is None)
            usage = usage.but(paused_s=usage.paused_s + seconds, paused_by_hand_s=by_hand_s)
            # The next sample saves it. Until then the older pair of figures gives the same total.
            run.control = run.control.but(usage=usage, pausing=pausing.but(counted_s=now))

    def _give_order(self, run: RunningAttempt) -> None:
        pausing, path, now = run.control.pausing, run.launch.pause_file, time.monotonic()
        assert pausing and path
        run.pause.stopping_since = (run.pause.stopping_since or now) if run.stopping else None
        ending = now - (run.pause.stopping_since or now) > SIGNAL_FIRST_S
        order = Order(
            until_s=0 if pausing.resumed else LEASE_S + math.ceil(now / 10) * 10,  # so that it is seldom rewritten
            note=f"{pausing.words}; its time limit is not running",
            lent=not pausing.resumed and self._has_guest(run, pausing),
            ending=ending,
        )
        if order != run.pause.order:
            with suppress(OSError):  # a job that does not get the order is passed over
                if pausing.resumed and not ending:
                    remove_order(path)
                else:
                    write_order(path, order)
                run.pause.order = order

    def _has_guest(self, run: RunningAttempt, pausing: Pausing) -> bool:
        cards = set(run.job.attempt.gpus)
        return any(
            other.started_at > pausing.began_s and cards.intersection(other.job.attempt.gpus)
            for other in self._attempts.all
        )

    def _has_outsider(self, run: RunningAttempt) -> bool:
        return any(card.outsiders for card in self._monitor.cards if card.index in run.job.attempt.gpus)
