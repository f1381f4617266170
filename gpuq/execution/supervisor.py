"""Watches a job's process tree until all of it is gone."""

import math
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpuq.execution.cgroup import JobCgroup
from gpuq.execution.exit_classification import timed_out
from gpuq.execution.launch import STOP_SIGNAL
from gpuq.host.processes import Process, ProcessTable, ram_in_use_mib
from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import Stop
from gpuq.models.states import Reason
from gpuq.units import format_size

_TOLD_TO_GO = {signal.SIGTERM, STOP_SIGNAL}
# Blocked while a job runs. SIGUSR1 says that the control file has changed; SIGIO retires the worker afterwards.
_AWAITED = {signal.SIGCHLD, signal.SIGUSR1, *_TOLD_TO_GO}
SIGNALS = _AWAITED | {signal.SIGIO, signal.SIGINT, signal.SIGHUP}
RAM_POLL_S = 0.5
KILL_POLL_S = 0.05
# A script gets this long to set its trap, even if its whole time limit is less than the warning it asked for.
SOONEST_WARNING_S = 2


@dataclass(frozen=True)
class EarlyWarning:
    """A signal ahead of the time limit."""

    number: int
    before_s: float
    is_for: Callable[[int], bool]  # by pid


class Supervisor:
    def __init__(
        self,
        leader: int,
        read_control: Callable[[], ControlFile],
        grace_s: float,
        ram_mib: int | None,
        cgroup: JobCgroup | None,
        early_warning: EarlyWarning | None,
    ) -> None:
        self._leader = leader
        self._read_control = read_control
        self._grace_s = grace_s
        self._ram_mib = ram_mib
        self._cgroup = cgroup
        self._early_warning = early_warning
        self._polled_ram_mib = None if cgroup and cgroup.limits_ram else ram_mib
        self._table = ProcessTable()
        self._started = time.monotonic()
        self._kill_at = math.inf
        self.code: int | None = None
        self.stop: Stop | None = None
        self.terminated = False  # the worker itself was told to go
        self.cpu_s = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def watch(self, control: ControlFile) -> int:
        """Returns the first process's exit code, negative after a signal."""
        while self._reap():
            if self.code is not None:
                self._wind_up(None)
            elif control.stop:
                self._wind_up(control.stop)
            elif control.time_s and self.seconds >= control.time_s:
                self._wind_up(timed_out(control.time_s))
            elif self.seconds >= self._warn_at_s(control):
                self._warn()
            if self._polled_ram_mib and self._over_ram(self._polled_ram_mib):
                self.stop = self.stop or out_of_ram(self._polled_ram_mib)
                self._kill_at = 0
            if time.monotonic() >= self._kill_at:
                self._kill_all()
            received = signal.sigtimedwait(_AWAITED, self._pause_s(control))
            if received and received.si_signo == signal.SIGUSR1:
                control = self._read_control()
            elif received and received.si_signo in _TOLD_TO_GO:
                self._shut_down(received)
        # At shutdown the job can get its SIGTERM, and end, before the worker has looked at its own.
        if received := signal.sigtimedwait(_TOLD_TO_GO, 0):
            self._shut_down(received)
        self.stop = self.stop or self._killed_for_ram()
        assert self.code is not None
        return self.code

    def _pause_s(self, control: ControlFile) -> float:
        if self._kill_at < math.inf:
            return max(KILL_POLL_S, self._kill_at - time.monotonic())
        until_limit_s = control.time_s - self.seconds if control.time_s else math.inf
        until_warning_s = self._warn_at_s(control) - self.seconds
        return max(0, min(until_limit_s, until_warning_s, RAM_POLL_S if self._polled_ram_mib else 3600))

    def _warn_at_s(self, control: ControlFile) -> float:
        if not (self._early_warning and control.time_s):
            return math.inf
        return max(control.time_s - self._early_warning.before_s, SOONEST_WARNING_S)

    def _warn(self) -> None:
        warning, self._early_warning = self._early_warning, None
        for process in self._members():
            if warning and warning.is_for(process.id.pid):
                process.id.signal(warning.number)

    def _reap(self) -> bool:
        """Whether any process is left."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self.cpu_s += usage.ru_utime + usage.ru_stime
                if pid == self._leader and self.code is None:
                    self.code = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False
        return True

    def _shut_down(self, received: signal.struct_siginfo) -> None:
        self.terminated = True
        # init's SIGTERM goes to every process, and a second one could break into a checkpoint.
        warned = received.si_pid == 1 and received.si_signo == signal.SIGTERM
        if received.si_signo == STOP_SIGNAL:
            cause = "the machine shut down, or its systemd scope was stopped"
        else:
            cause = "the machine shut down" if warned else "its worker was told to stop"
        self._wind_up(Stop(reason=Reason.LOST, message=cause), warn=not warned)

    def _wind_up(self, stop: Stop | None, warn: bool = True) -> None:
        if self._kill_at == math.inf:
            self.stop, self._kill_at = stop, time.monotonic() + self._grace_s
            if warn:
                self._signal_all(signal.SIGTERM, signal.SIGCONT)

    def _members(self) -> list[Process]:
        self._table.refresh()
        return self._table.descendants(os.getpid())

    def _signal_all(self, *numbers: int) -> None:
        for process in self._members():
            for number in numbers:
                process.id.signal(number)

    def _kill_all(self) -> None:
        if self._cgroup:
            self._cgroup.kill()
        self._signal_all(signal.SIGKILL)

    def _killed_for_ram(self) -> Stop | None:
        """The exit code cannot tell: the kernel's kill looks like anyone's."""
        events = self._cgroup.memory_events() if self._cgroup else {}
        if not events.get("oom_kill"):
            return None
        if self._ram_mib and events.get("oom"):
            return out_of_ram(self._ram_mib)
        message = "was killed when the machine ran out of host RAM: give jobs --ram, so that they wait for room"
        return Stop(reason=Reason.OUT_OF_RAM, message=message)

    def _over_ram(self, limit_mib: int) -> bool:
        members = self._members()
        return sum(process.rss_mib for process in members) > limit_mib and ram_in_use_mib(members) > limit_mib


def out_of_ram(limit_mib: int) -> Stop:
    message = f"went over its {format_size(limit_mib)} of host RAM: ask for more with --ram"
    return Stop(reason=Reason.OUT_OF_RAM, message=message)
