"""Finds and signals the containers of a running attempt.

A container is the job's only if both say so: a record in the job's private folder names its first process, and the
kernel shows that this process has that folder mounted. A label would not do, since anyone can copy one.
"""

import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuq.containers.folder import OUT_OF_RAM, ContainerFolder, ContainerRecord
from gpuq.host.processes import Process, ProcessId, ProcessTable, has_mount, inner_pid, prepared_for, read_process

ENGINE_ANSWER_S = 3


@dataclass
class Container:
    record: ContainerRecord
    init: ProcessId
    mount_point: str
    members: list[Process] = field(default_factory=list)  # as last found
    _killed_at: float = -math.inf

    def find(self, table: ProcessTable) -> list[Process]:
        """What `docker exec` starts in it is a sibling of its first process."""
        first = read_process(self.init.pid)
        if not first or first.id != self.init:
            self.members = []
        else:
            known = {self.init.pid, *(process.id.pid for process in self.members if table.has(process.id))}
            siblings = [pid for pid in table.children(first.parent) if pid in known or has_mount(pid, self.mount_point)]
            self.members = table.trees([self.init.pid, *siblings])
        return self.members

    def signal(self, number: int, recipients: Sequence[ProcessId]) -> None:
        if number == signal.SIGTERM and self._would_not_notice(number):
            number = signal.SIGKILL
        refused = [process for process in recipients if not process.signal(number)]
        # Root is never refused, and must never run the command that a record names.
        if refused and os.getuid() != 0 and number != signal.SIGCONT:
            self._signal_through_engine(number, refused)

    def _would_not_notice(self, number: int) -> bool:
        """The kernel drops a signal that pid 1 has no handler for, so the whole grace would pass for nothing."""
        return inner_pid(self.init.pid) == 1 and not any(prepared_for(each.id.pid, number) for each in self.members)

    def _signal_through_engine(self, number: int, processes: Sequence[ProcessId]) -> None:
        engine, container = self.record.engine, self.record.id
        if number == signal.SIGKILL:
            if time.monotonic() > self._killed_at + ENGINE_ANSWER_S:
                self._killed_at = time.monotonic()
                engine.ask("kill", container, timeout_s=ENGINE_ANSWER_S)
            return
        # `docker kill` reaches only the first process, which is often a shell that passes nothing on.
        if others := [str(pid) for each in processes if each != self.init and (pid := inner_pid(each.pid))]:
            script = f"kill -{number:d} {' '.join(others)}"
            engine.ask("exec", "--user=0", container, "sh", "-c", script, timeout_s=ENGINE_ANSWER_S)
        if self.init in processes:
            engine.ask("kill", f"--signal={number:d}", container, timeout_s=ENGINE_ANSWER_S)


class JobContainers:
    def __init__(self, peaks_folder: str, uid: int) -> None:
        self._folder, self._uid = ContainerFolder(peaks_folder), uid
        self._records: list[ContainerRecord] = []
        self._running: dict[ProcessId, Container] = {}

    def running(self) -> list[Container]:
        """One that has been seen stays the job's, whatever becomes of its record."""
        self._records, mount_point = self._folder.records(self._uid), self._folder.mount_point
        for record in self._records:
            init = ProcessId(*record.init) if record.init else None
            if init and init not in self._running and has_mount(init.pid, mount_point):
                self._running[init] = Container(record, init, mount_point)
        self._running = {init: container for init, container in self._running.items() if init.alive}
        return list(self._running.values())

    def names(self) -> dict[int, str]:
        """Of those that run, by the pid of each one's watcher, which will end with its exit code."""
        return {each.record.watcher[0]: f"container {each.record.name}" for each in self._running.values()}

    def watchers(self) -> list[ProcessId]:
        """As last read. These are only the job's word, so they may be spared or waited for, but never signalled."""
        return [watcher for record in self._records if (watcher := ProcessId(*record.watcher)).alive]

    def attendants(self, table: ProcessTable, number: int) -> set[int]:
        """The pids that should not get a signal which is meant for the job's work.

        A client and Podman's conmon would pass it on, and a second SIGTERM could break into a checkpoint. A watcher
        has to see its container out, but needs to hear of a stop that comes while the container is still starting.
        """
        watchers = {watcher.pid for watcher in self.watchers()}
        spared = {process.id.pid for process in table.trees(watchers)}
        if number == signal.SIGTERM:
            spared -= watchers
        for container in self._running.values():
            client = table.trees([container.record.client[0]])  # compose is its child
            spared |= {container.record.watcher[0], *(process.id.pid for process in client)}
            spared |= {process.parent for process in container.members if process.id == container.init}
        return spared - {process.id.pid for container in self._running.values() for process in container.members}

    @property
    def ran_out_of_ram(self) -> bool:
        return self._folder.has_mark(OUT_OF_RAM)
