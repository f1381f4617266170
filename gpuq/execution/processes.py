"""The processes of a running attempt, for each kind of attempt: how they are found, measured and signalled."""

import math
import signal
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from gpuq.containers.running import Container, JobContainers
from gpuq.execution.cgroup import JobCgroup
from gpuq.execution.exit_classification import out_of_ram
from gpuq.host.exit_watch import ExitWatch
from gpuq.host.processes import Process, ProcessId, ProcessTable, has_variable, owner_of, ram_in_use_mib
from gpuq.models.job import Stop

# With no more RAM than this outside a job's largest process, as under a shell, the cheap sum is near enough.
NEGLIGIBLE_MIB = 64
# The exact count of RAM is slow for a large job, so it is taken no more often than keeps it to this share of a core.
RAM_COUNT_CPU_SHARE = 0.01
# For this long, SIGKILL spares what attends a container, which may be in the middle of starting.
ATTENDANTS_GRACE_S = 10


class JobProcesses:
    """What a worker started. The worker is their `parent`, and collects their orphans for as long as it lives.

    A container's processes descend from its engine instead. Every kind of attempt can have those too.
    """

    def __init__(self, table: ProcessTable, parent: ProcessId | None = None, seen: Iterable[ProcessId] = ()) -> None:
        """`seen` are processes that are known to be the job's, such as those that an earlier daemon found."""
        self._table, self._seen = table, list(seen)
        self.parent = parent
        self.leader: ProcessId | None = None  # the job's first process
        self.cgroup: JobCgroup | None = None
        self.containers: JobContainers | None = None
        self.members: list[Process] = []  # as last found
        self._running: list[Container] = []  # likewise
        self._first_kill_at = math.inf

    def find(self, refresh: bool = True) -> list[Process]:
        """Without `refresh`, it goes by the process table as the caller last refreshed it."""
        self._running = self.containers.running() if self.containers else []
        if refresh:
            self._table.refresh()
        roots = [process.pid for process in self._seen if self._table.has(process)]
        if self.parent and self.parent.alive:
            roots += [self.parent.pid]
        else:
            roots += self.cgroup.pids() if self.cgroup else []
            roots += self._table.session(self.leader) if self.leader else []
        own = [process for process in self._table.trees(roots) if self._belongs(process)]
        contained = [process for container in self._running for process in container.find(self._table)]
        self.members = list({process.id: process for process in (*own, *contained)}.values())
        self._seen = [process.id for process in self.members]
        return self.members

    def roots(self) -> list[ProcessId]:
        """The members from which the others descend, and so all that a later search needs."""
        pids = {process.id.pid for process in self.members}
        return [process.id for process in self.members if process.parent not in pids] or self._seen

    def keep_the_job_running(self) -> bool:
        return bool(self.find())

    def exit_code(self) -> int | None:
        """Of the first process, where neither a worker nor a client reports it. None if it cannot be known."""
        return None

    def has_containers(self) -> bool:
        return bool(self.containers and self.containers.running())

    def is_over_ram(self, limit_mib: int) -> bool:
        """This waits for the exact count, which only a worker has the time for."""
        if self.cgroup and self.cgroup.limits_ram and not self.has_containers():
            return False  # the kernel sees to it
        members = self.find()
        return sum(process.rss_mib for process in members) > limit_mib and ram_in_use_mib(members) > limit_mib

    def killed_for_ram(self, limit_mib: int | None) -> Stop | None:
        if limit_mib and self.containers and self.containers.ran_out_of_ram:
            return out_of_ram(limit_mib)
        return self.cgroup.killed_for_ram(limit_mib) if self.cgroup else None

    def recipients(self, number: int) -> list[Process]:
        """The members that a signal for the whole job should reach."""
        members = self.find()
        if number == signal.SIGKILL:
            self._first_kill_at = min(self._first_kill_at, time.monotonic())
            if time.monotonic() > self._first_kill_at + ATTENDANTS_GRACE_S:
                return members
        if number == signal.SIGCONT or not self.containers:
            return members
        spared = self.containers.attendants(self._table, number)
        return [process for process in members if process.id.pid not in spared]

    def send(self, number: int, recipients: Iterable[Process]) -> None:
        left = {process.id for process in recipients}
        for container in self._running:
            if inside := [process.id for process in container.members if process.id in left]:
                left.difference_update(inside)
                container.signal(number, inside)
        # In the order of the search, so that a shell gets it before the command that it waits for.
        for process in self.members:
            if process.id in left:
                process.id.signal(number)

    def signal(self, *numbers: int) -> None:
        for number in numbers:
            recipients = self.recipients(number)
            if self.cgroup and number == signal.SIGKILL and len(recipients) == len(self.members):
                self.cgroup.kill()
            self.send(number, recipients)

    def _belongs(self, process: Process) -> bool:
        return process.id != self.parent


class ClientsChildren(JobProcesses):
    """What `gpuq run` started in its own terminal."""

    def __init__(
        self, table: ProcessTable, client: ProcessId, uid: int, folder: str, seen: Iterable[ProcessId]
    ) -> None:
        super().__init__(table, client, seen)
        self._client, self._uid, self._folder = client, uid, folder

    def keep_the_job_running(self) -> bool:
        if not self.find() and not self._client.alive:
            # A client that was killed may have left orphans that were never seen. They inherit the job's variables.
            own = (each for each in self._table.started_since(self._client) if owner_of(each.pid) == self._uid)
            self._seen = [each for each in own if has_variable(each.pid, "GPUQ_JOB_PEAKS", self._folder)]
            self.find(refresh=False)
        return bool(self.members)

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


class AdoptedProcess(ClientsChildren):
    """A process that was already running when `gpuq adopt` made it a job, and all that it starts."""

    def __init__(
        self, table: ProcessTable, client: ProcessId, uid: int, folder: str, seen: Iterable[ProcessId]
    ) -> None:
        super().__init__(table, client, uid, folder, seen)
        self._exit = ExitWatch(client, wants_code=True)

    def exit_code(self) -> int | None:
        return self._exit.code()

    def _belongs(self, process: Process) -> bool:
        return owner_of(process.id.pid) == self._uid


# By the command's `attached`.
ATTACHED_KINDS = {"terminal": ClientsChildren, "process": ClientItself, "adopted": AdoptedProcess}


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
