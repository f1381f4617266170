"""Keeps a running attempt to its limits, and stops it: SIGTERM, the grace period, then SIGKILL.

An attempt's worker runs this. The daemon runs it for an attempt that has no worker.
"""

import math
import os
import signal
from collections.abc import Callable

from gpuq.execution.exit_classification import out_of_ram, timed_out
from gpuq.execution.launch import STOP_SIGNAL
from gpuq.execution.processes import JobProcesses
from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import Job, Stop
from gpuq.models.states import Reason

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
        self._warning = job.command.batch.signal if job.command.batch else None
        self._first_step_s: float | None = None
        self.kill_at_s = math.inf  # once it is being stopped
        self.outlived_grace = False
        self.stop: Stop | None = None  # why, unless its first process had already ended by itself

    def step(self, control: ControlFile, now_s: float) -> float:
        """Does what is due, and returns how long the next step can wait unless the control file changes."""
        if self._first_step_s is None:
            self._first_step_s = now_s
        limit_s = control.time_s or math.inf
        if control.stop or now_s >= limit_s:
            self.terminate(control.stop or timed_out(limit_s), now_s)
        elif now_s >= self._warn_at_s(limit_s):
            self._warn()
        if self._ram_mib and self._is_over_ram and self._is_over_ram(self._ram_mib):
            self.stop, self.kill_at_s = self.stop or out_of_ram(self._ram_mib), min(self.kill_at_s, now_s)
        if now_s >= self.kill_at_s:
            if self.stop and self.stop.reason is not Reason.OUT_OF_RAM and self._processes.find():
                self.outlived_grace = True
            self._processes.signal(signal.SIGKILL)
            return KILL_POLL_S
        due_s = self.kill_at_s if self.kill_at_s < math.inf else min(limit_s, self._warn_at_s(limit_s))
        return min(due_s - now_s, RAM_POLL_S if self._ram_mib else LONGEST_PAUSE_S)

    def terminate(self, stop: Stop | None, now_s: float, *, signalled: bool = False) -> None:
        """Only the first call counts: a second SIGTERM could break into a checkpoint."""
        if self.kill_at_s == math.inf:
            self.stop, self.kill_at_s = stop, now_s + self._grace_s
            if not signalled:
                self._processes.signal(signal.SIGTERM, signal.SIGCONT)

    def _warn_at_s(self, limit_s: float) -> float:
        """When to send the signal that a Slurm script asked for ahead of its time limit."""
        if not self._warning or self.kill_at_s < math.inf:
            return math.inf
        at_s = max(limit_s - self._warning.before_s, SOONEST_WARNING_S)
        # If it was due before this supervisor took over, the one before has sent it.
        return at_s if at_s >= (self._first_step_s or 0) else math.inf

    def _warn(self) -> None:
        warning, self._warning = self._warning, None
        assert warning
        for process in self._processes.find():
            is_step = os.path.lexists(f"{self._peaks_folder}/step-{process.id.pid}")  # a mark that srun leaves
            if process.id == self._processes.leader if warning.to_shell else is_step:
                process.id.signal(warning.number)
