"""Keeps a running attempt to its limits, and stops it: SIGTERM, the grace period, then SIGKILL.

An attempt's worker runs this. The daemon runs it for an attempt that has no worker.
"""

import math
import signal
import time
from collections.abc import Callable

from gpuq.caps.pauses import read_pause_reports, uncounted_s
from gpuq.execution import save_signal
from gpuq.execution.exit_classification import out_of_ram, timed_out
from gpuq.execution.launch import STOP_SIGNAL
from gpuq.execution.processes import JobProcesses
from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import Job, Stop
from gpuq.models.states import Reason
from gpuq.units import format_duration

SHUTDOWN_SIGNALS = {signal.SIGTERM, STOP_SIGNAL}
# A worker waits for these while its job runs. SIGUSR1 says that the control file has changed.
AWAITED_SIGNALS = {signal.SIGCHLD, signal.SIGUSR1, *SHUTDOWN_SIGNALS}
# It blocks all of these meanwhile. SIGIO retires it afterwards.
SIGNALS = AWAITED_SIGNALS | {signal.SIGIO, signal.SIGINT, signal.SIGHUP}

RAM_POLL_S = 0.5
KILL_POLL_S = 0.05
LONGEST_PAUSE_S = 3600
# A script gets this long to set its trap, even if its whole time limit is less than the warning that it asked for.
SOONEST_WARNING_S = 2
# After a job has asked to be requeued: the time for it to read the answer before SIGTERM, and until SIGKILL.
ANSWER_S, SAVED_GRACE_S = 2, 10
_RESUMABLE = {Reason.PREEMPTED, Reason.REQUEUED, Reason.TIMEOUT}


class Supervisor:
    """Its times are seconds since the attempt began, by the monotonic clock, since the wall clock can step."""

    def __init__(
        self,
        job: Job,
        processes: JobProcesses,
        grace_s: float,
        peaks_folder: str,
        is_over_ram: Callable[[int], bool] | None,
    ) -> None:
        """`is_over_ram` is given the job's limit in MiB. It is None where the kernel enforces that limit."""
        self._processes, self._grace_s, self._peaks_folder = processes, grace_s, peaks_folder
        self._ram_mib, self._is_over_ram = job.resources.ram_mib if is_over_ram else None, is_over_ram
        self._signal = job.signal or (job.command.batch.signal if job.command.batch else None)
        # A job that saves and exits with 0 has not succeeded. Slurm says that it has, and its scripts rely on that.
        self._ends_on_warning = bool(job.signal or job.continuations)
        self.warned: Stop | None = None  # how it has ended, if it now ends by itself
        self._warned_of_s: float | None = None  # the time limit at the warning
        self._signalled_s, self._saved_s = -math.inf, math.inf
        self._saving = self._terminated = False
        self._uid, self._paused_s = job.account.uid, 0.0
        self._first_step_s: float | None = None
        self.kill_at_s = math.inf  # once it is being stopped
        self.outlived_grace = False
        self.stop: Stop | None = None  # why, unless its first process had already ended by itself

    def step(self, control: ControlFile, now_s: float) -> float:
        """Does what is due, and returns how long the next step can wait unless the control file changes."""
        # A process that dies in a pause takes its report's word with it, before the daemon has given the sum.
        self._paused_s = max(self._paused_s, self._count_pauses(control))
        run_s = now_s - self._paused_s  # what the time limit and its warning go by
        if self._first_step_s is None:
            self._first_step_s = run_s
        limit_s = control.time_s or math.inf
        if limit_s > (self._warned_of_s or math.inf):
            self.warned = None
        if control.saved:
            self._end_soon(control.stop, now_s)
        elif control.stop or run_s >= limit_s:
            self.terminate(control.stop or timed_out(limit_s), now_s)
        elif run_s >= self._warn_at_s(limit_s):
            self._warn(limit_s, now_s)
        if self._ram_mib and self._is_over_ram and self._is_over_ram(self._ram_mib):
            self.stop, self.kill_at_s = self.stop or out_of_ram(self._ram_mib), min(self.kill_at_s, now_s)
        if now_s >= self.kill_at_s:
            if self.stop and self.stop.reason is not Reason.OUT_OF_RAM and self._processes.find():
                self.outlived_grace = not control.saved
            self._processes.signal(signal.SIGKILL)
            return KILL_POLL_S
        due_s = self.kill_at_s if self.kill_at_s < math.inf else self._paused_s + min(limit_s, self._warn_at_s(limit_s))
        if not self._terminated:
            due_s = min(due_s, self._saved_s + ANSWER_S)
        return min(due_s - now_s, RAM_POLL_S if self._ram_mib else LONGEST_PAUSE_S)

    def terminate(self, stop: Stop | None, now_s: float, *, signalled: bool = False) -> None:
        """The first call starts the grace. Each signal is sent once, since a second could break into a checkpoint."""
        self._terminated |= signalled
        resumable = stop is not None and stop.reason in _RESUMABLE
        if self.kill_at_s == math.inf:
            self.stop, self.kill_at_s = stop, now_s + self._grace_s
            self._saving = stop is not None and resumable and self._ask_to_save(stop, now_s)
        if not self._terminated and not (self._saving and resumable):
            self._terminated = True
            self._processes.signal(signal.SIGTERM, signal.SIGCONT)

    def _ask_to_save(self, stop: Stop, now_s: float) -> bool:
        """Returns whether the job has its own signal, in place of SIGTERM."""
        if not self._signal or (stop.reason is Reason.TIMEOUT and self._signal.before_s):
            return False
        self._processes.signal(signal.SIGCONT)
        just_warned = now_s < self._signalled_s + self._grace_s
        return just_warned or save_signal.send(self._signal, self._processes, self._peaks_folder)

    def _end_soon(self, stop: Stop | None, now_s: float) -> None:
        """For a job that has asked to be requeued. Lightning then neither exits nor heeds SIGTERM."""
        if self._saved_s == math.inf:
            self._saved_s, self.stop = now_s, self.stop or stop
            self.kill_at_s = min(self.kill_at_s, now_s + min(self._grace_s, SAVED_GRACE_S))
        if now_s >= self._saved_s + ANSWER_S:
            self.terminate(None, now_s)

    def _count_pauses(self, control: ControlFile) -> float:
        if not control.pausing:
            return control.usage.paused_s
        living = {process.id.pid for process in self._processes.find()}.intersection(control.pausing.pids)
        reports = read_pause_reports(self._peaks_folder, self._uid, living)
        return control.usage.paused_s + uncounted_s(control.pausing, reports, time.monotonic())

    def _warn_at_s(self, limit_s: float) -> float:
        """When to send the signal that the job asked for ahead of its time limit."""
        if not (self._signal and self._signal.before_s) or self._warned_of_s == limit_s or self.kill_at_s < math.inf:
            return math.inf
        at_s = max(limit_s - self._signal.before_s, SOONEST_WARNING_S)
        # If it was due before this supervisor took over, the one before has sent it.
        return at_s if at_s >= (self._first_step_s or 0) and at_s + self._paused_s > self._signalled_s else math.inf

    def _warn(self, limit_s: float, now_s: float) -> None:
        assert self._signal
        self._warned_of_s = limit_s
        if save_signal.send(self._signal, self._processes, self._peaks_folder):
            self._signalled_s = now_s
            if self._ends_on_warning:
                message = f"ended after {self._signal.name}, ahead of its time limit of {format_duration(limit_s)}"
                self.warned = Stop(reason=Reason.TIMEOUT, message=message)
