"""The process table.

It reads /proc/PID/stat itself. psutil gives start times by the wall clock, which can step, and finds
children by reading every process on the machine each time, which is too slow to do every second.
"""

import ctypes
import functools
import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpuq.units import MIB

if TYPE_CHECKING:
    import asyncio

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_PR_SET_CHILD_SUBREAPER = 36


class ProcessId(NamedTuple):
    """Within one boot, this names one process for ever, though pids are reused."""

    pid: int
    start: int

    @classmethod
    def own(cls) -> ProcessId:
        process = read_process(os.getpid())
        assert process
        return process.id

    @property
    def alive(self) -> bool:
        process = read_process(self.pid)
        return process is not None and process.id == self

    def signal(self, number: int) -> bool:
        """False if it is someone else's, and the caller may not signal it."""
        try:
            if self.alive:
                os.kill(self.pid, number)
        except ProcessLookupError:
            pass
        except PermissionError:
            return False
        return True


@dataclass(frozen=True, slots=True)
class Process:
    id: ProcessId
    name: str
    parent: int
    session: int
    cpu_s: float  # its own, and that of the children it has reaped
    rss_mib: float


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def read_process(pid: int) -> Process | None:
    """None if it is gone, or only waits to be reaped."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(4096).rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()  # from field 3 of proc(5) on
    # A main thread that has exited shows as a zombie while the other threads run on.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Process(
        id=ProcessId(pid, int(fields[19])),
        name=head.partition(b"(")[2].decode(errors="replace"),
        parent=int(fields[1]),
        session=int(fields[3]),
        cpu_s=sum(map(int, fields[11:15])) / _TICKS_A_SECOND,
        rss_mib=int(fields[21]) * _PAGE / MIB,
    )


def ram_in_use_mib(processes: Iterable[Process]) -> float:
    """Counts once the pages that forked loaders share. The kernel walks every page for this, so it is slow."""
    total_mib = hidden_mib = 0.0
    for process in processes:
        try:
            lines = Path(f"/proc/{process.id.pid}/smaps_rollup").read_text().splitlines()
            total_mib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024
        except OSError:
            # Another account's, as in a container. Their sum would count a shared page once for each loader.
            hidden_mib = max(hidden_mib, process.rss_mib if process.id.alive else 0)
    return total_mib + hidden_mib


def bytes_moved(pid: int) -> int:
    """How much it has read and written, or 0 if that cannot be seen."""
    try:
        return sum(map(int, Path(f"/proc/{pid}/io").read_text().split()[1:4:2]))
    except OSError:
        return 0


def owner_of(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def has_mount(pid: int, mount_point: str) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/mountinfo", "rb") as mounts:
        return any(line.split(b" ", 5)[4] == os.fsencode(mount_point) for line in mounts)
    return False


def has_variable(pid: int, name: str, value: str) -> bool:
    """In the environment that its program was started with."""
    with suppress(OSError):
        return os.fsencode(f"{name}={value}") in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    return False


def _status(pid: int) -> dict[str, str]:
    with suppress(OSError):
        return dict(line.partition(":")[::2] for line in Path(f"/proc/{pid}/status").read_text("latin-1").split("\n"))
    return {}


def inner_pid(pid: int) -> int | None:
    """The pid that the process itself sees."""
    return next(map(int, _status(pid).get("NSpid", "").split()[-1:]), None)


def prepared_for(pid: int, number: int) -> bool:
    """Whether it catches, ignores or blocks the signal."""
    status = _status(pid)
    return any(int(status.get(mask, "0"), 16) >> (number - 1) & 1 for mask in ("SigCgt", "SigIgn", "SigBlk"))


def resource_limits(pid: int) -> dict[int, tuple[int, int]] | None:
    """Soft and hard, by RLIMIT number. -1 is no limit, as format 1 stores it.

    From /proc, since prlimit takes a right that containers deny root.
    """
    try:
        rows = Path(f"/proc/{pid}/limits").read_text().splitlines()[1:]
    except OSError:
        return None
    pairs = ([-1 if word == "unlimited" else int(word) for word in row[26:].split()[:2]] for row in rows)
    return {kind: (soft, hard) for kind, (soft, hard) in enumerate(pairs)} or None


class ProcessTable:
    """Who descends from whom. A refresh reads only the processes that are new, or whose parent has gone."""

    def __init__(self) -> None:
        self._known: dict[int, Process] = {}
        self._inodes: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}

    def refresh(self) -> None:
        # A reused pid has a new inode in /proc, which comes free with the listing.
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdigit()}
        same = {pid for pid, inode in inodes.items() if self._inodes.get(pid) == inode} | {0}
        known, self._known, self._inodes = self._known, {}, inodes
        self._children = defaultdict(list)
        for pid in inodes:
            process = known.get(pid)
            if not (process and pid in same and process.parent in same):
                process = read_process(pid)
            if process:
                self._known[pid] = process
                self._children[process.parent].append(pid)

    def has(self, process: ProcessId) -> bool:
        known = self._known.get(process.pid)
        return known is not None and known.id == process

    def started_since(self, first: ProcessId) -> list[ProcessId]:
        return [process.id for process in self._known.values() if process.id.start >= first.start]

    def children(self, pid: int) -> list[int]:
        return self._children.get(pid, [])

    def trees(self, roots: Iterable[int]) -> list[Process]:
        """These processes and all under them, freshly read."""
        found: dict[int, Process | None] = {}
        pending = list(roots)
        while pending:
            if (pid := pending.pop()) not in found:
                found[pid] = read_process(pid)
                pending += self._children.get(pid, ())
        return [process for process in found.values() if process]

    def session(self, leader: ProcessId) -> list[int]:
        """A session's number is not reused while it has members, but can be once they are all gone."""
        holder = self._known.get(leader.pid)
        if holder and holder.id != leader:
            return []
        return [pid for pid, process in self._known.items() if process.session == leader.pid]


def kill_child(child: asyncio.subprocess.Process) -> None:
    """Its own `kill` reaps a child that has just died, and asyncio, which waits for it too, logs that as a fault."""
    with suppress(ChildProcessError, ProcessLookupError):
        if child.returncode is None and not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            os.kill(child.pid, signal.SIGKILL)


def collect_orphans(on: bool) -> None:
    """Orphans then stay this process's descendants, whatever session they move to."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl")
