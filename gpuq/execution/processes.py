"""The processes of a running attempt, for each kind of attempt: how they are found, measured and signalled."""

import signal
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from gpuq.execution.cgroup import JobCgroup
from gpuq.host.processes import Process, ProcessId, ProcessTable, owner_of, ram_in_use_mib

# With no more RAM than this outside a job's largest process, as under a shell, the cheap sum is near enough.
NEGLIGIBLE_MIB = 64
# The exact count of RAM is slow for a large job, so it is taken no more often than keeps it to this share of a core.
RAM_COUNT_CPU_SHARE = 0.01


class JobProcesses:
    """What a worker started. The worker is their `parent`, and collects their orphans for as long as it lives."""

    def __init__(self, table: ProcessTable, parent: ProcessId | None = None, seen: Iterable[ProcessId] = ()) -> None:
        """`seen` are processes that are known to be the job's, such as those that an earlier daemon found."""
        self._table, self._seen = table, list(seen)
        self.parent = parent
        self.leader: ProcessId | None = None  # the job's first process
        self.cgroup: JobCgroup | None = None
        self.members: list[Process] = []  # as last found

    def find(self, refresh: bool = True) -> list[Process]:
        """Without `refresh`, it goes by the process table as the caller last refreshed it."""
        if refresh:
            self._table.refresh()
        roots = [process.pid for process in self._seen if self._table.has(process)]
        if self.parent and self.parent.alive:
            roots += [self.parent.pid]
        else:
            roots += self.cgroup.pids() if self.cgroup else []
            roots += self._table.session(self.leader) if self.leader else []
        self.members = [process for process in self._table.trees(roots) if self._belongs(process)]
        self._seen = [process.id for process in self.members]
        return self.members

    def roots(self) -> list[ProcessId]:
        """The members from which the others descend, and so all that a later search needs."""
        pids = {process.id.pid for process in self.members}
        return [process.id for process in self.members if process.parent not in pids] or self._seen

    def keep_the_job_running(self) -> bool:
        return bool(self.find())

    def signal(self, *numbers: int) -> None:
        if self.cgroup and signal.SIGKILL in numbers:
            self.cgroup.kill()
        for process in self.find():
            for number in numbers:
                process.id.signal(number)

    def _belongs(self, process: Process) -> bool:
        return process.id != self.parent


class ClientsChildren(JobProcesses):
    """What `gpuq run` started in its own terminal."""

    def __init__(self, table: ProcessTable, client: ProcessId, uid: int, seen: Iterable[ProcessId] = ()) -> None:
        super().__init__(table, client, seen)
        self._uid = uid

    def _belongs(self, process: Process) -> bool:
        # What the user started with sudo is not theirs to signal, so neither is it gpuq's.
        return super()._belongs(process) and owner_of(process.id.pid) == self._uid


class ClientItself(ClientsChildren):
    """A process that called `gpuq.reserve`. It outlives its job, and what it then holds counts as an outsider's."""

    def keep_the_job_running(self) -> bool:
        return False

    def signal(self, *numbers: int) -> None:
        """gpuq never signals a notebook's kernel."""

    def _belongs(self, process: Process) -> bool:
        return owner_of(process.id.pid) == self._uid


def is_over_ram(members: Sequence[Process], limit_mib: int) -> bool:
    """This waits for the exact count, which only a worker has the time for."""
    return sum(process.rss_mib for process in members) > limit_mib and ram_in_use_mib(members) > limit_mib


class RamMeter:
    """A job's host RAM for the daemon, with the pages that its processes share counted once."""

    _thread = ThreadPoolExecutor(1)

    def __init__(self) -> None:
        self.mib = 0
        self._counted_mib = 0.0
        self._counting: Future[None] | None = None
        self._next_at = 0.0

    def update(self, members: Sequence[Process]) -> None:
        """Never waits: until the exact count comes, the largest process stands for the job."""
        sizes = [process.rss_mib for process in members]
        summed, largest = sum(sizes), max(sizes, default=0)
        if summed - largest <= NEGLIGIBLE_MIB:
            self.mib = round(summed)
            return
        self.mib = round(min(summed, max(largest, self._counted_mib)))
        if (not self._counting or self._counting.done()) and time.monotonic() >= self._next_at:
            self._counting = self._thread.submit(self._count, members)

    def _count(self, members: Sequence[Process]) -> None:
        began = time.thread_time()
        self._counted_mib = ram_in_use_mib(members)
        self._next_at = time.monotonic() + (time.thread_time() - began) / RAM_COUNT_CPU_SHARE
