"""Tells work that a job's command left in the background from idle helpers, such as TensorBoard."""

import signal
from collections.abc import Collection, Mapping, Sequence

from gpuq.host.processes import Process, ProcessId, bytes_moved

POLL_S = 0.25
# What shows no work for this long after the command's end is a helper. The driver reports utilisation a second late.
SHORT_WATCH_S = 3
# What has been seen to work may be waiting for a disk or a download, so it gets longer.
LONG_WATCH_S = 60
# Either of these within SHORT_WATCH_S is work. A monitor such as `nvidia-smi -l` stays well below both.
WORK_CPU_S = 0.3
WORK_BYTES = 4 * 2**20
# A script often ends by sending one of these to a server that it started, and that is no failure.
_ASKED_TO_END = {code for n in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM) for code in (-n, 128 + n)}


class Background:
    """Its times are seconds since the attempt began."""

    def __init__(self, now_s: float) -> None:
        self._worked_at_s = now_s
        self._marks: dict[ProcessId, tuple[float, float, int]] = {}  # when last marked, and the CPU time and bytes then
        # The names, by pid, of those seen to work. One that has ended stays, since its exit code comes later.
        self.working: dict[int, str] = {}
        self.failure: tuple[str, int] | None = None  # the name and exit code of the first of them that failed

    def is_at_work(self, members: Sequence[Process], busy_on_gpu: Collection[int], now_s: float) -> bool:
        """Whether the job should go on waiting for these processes."""
        marks = {}
        for process in members:
            pid, mark = process.id.pid, (now_s, process.cpu_s, bytes_moved(process.id.pid))
            at_s, cpu_s, moved = earlier = self._marks.get(process.id, mark)
            marks[process.id] = mark if now_s - at_s > SHORT_WATCH_S else earlier
            if pid in busy_on_gpu or mark[1] - cpu_s >= WORK_CPU_S or mark[2] - moved >= WORK_BYTES:
                self._worked_at_s, self.working[pid] = now_s, process.name
        self._marks = marks
        has_worked = any(process.id.pid in self.working for process in members)
        return now_s < self._worked_at_s + (LONG_WATCH_S if has_worked else SHORT_WATCH_S)

    def expect_work(self, names: Mapping[int, str]) -> None:
        """Counts these processes, by pid, as seen to work. A container is started in the background on purpose."""
        self.working |= names

    def note_exit(self, pid: int, code: int) -> None:
        if code and code not in _ASKED_TO_END and pid in self.working:
            self.failure = self.failure or (self.working[pid], code)
