"""A job's cgroup: `job`, beside `worker`, in the scope that systemd has delegated to its worker."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuq.execution.exit_classification import out_of_ram
from gpuq.host.processes import ProcessId
from gpuq.models.job import Stop
from gpuq.models.states import Reason
from gpuq.units import MIB

ROOT = Path("/sys/fs/cgroup")


def scope_name(worker: ProcessId) -> str:
    """An attempt's stage file names its worker, so any later daemon can find the job's cgroup."""
    return f"gpuq-worker-{worker.pid}-{worker.start}.scope"


def own_cgroup() -> Path | None:
    """None without cgroup v2."""
    if (ROOT / "cgroup.controllers").exists():
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                return ROOT / line.removeprefix("0::/")
    return None


def divide(scope: Path) -> None:
    """The kernel limits a cgroup's children only while it holds no process itself."""
    (scope / "worker").mkdir(exist_ok=True)
    (scope / "worker/cgroup.procs").write_text("0")
    if "memory" in (scope / "cgroup.controllers").read_text().split():
        (scope / "cgroup.subtree_control").write_text("+memory")


@dataclass(frozen=True)
class JobCgroup:
    folder: Path

    @classmethod
    def of_own_job(cls) -> JobCgroup | None:
        own = own_cgroup()
        return cls(own.parent / "job") if own and own.parent.name == scope_name(ProcessId.own()) else None

    @classmethod
    def of_worker(cls, worker: ProcessId) -> JobCgroup | None:
        """For the daemon, whose unit is in the same slice as the workers' scopes."""
        own = own_cgroup()
        return cls(own.parent / scope_name(worker) / "job") if own else None

    @property
    def limits_ram(self) -> bool:
        return (self.folder / "memory.max").exists()

    def create(self, ram_mib: int | None) -> None:
        self.folder.mkdir()
        if not self.limits_ram:
            return
        # Otherwise the kernel kills one data loader, and the job hangs or carries on without it.
        (self.folder / "memory.oom.group").write_text("1")
        if ram_mib:
            (self.folder / "memory.max").write_text(str(ram_mib * MIB))
            with suppress(OSError):  # a kernel that keeps no account of swap
                (self.folder / "memory.swap.max").write_text("0")

    def enter(self) -> None:
        (self.folder / "cgroup.procs").write_text("0")

    def pids(self) -> list[int]:
        with suppress(OSError):
            return [int(pid) for pid in (self.folder / "cgroup.procs").read_text().split()]
        return []

    def kill(self) -> None:
        """No fork can outrun this. Linux before 5.14 lacks it, so callers signal each process too."""
        with suppress(OSError):
            (self.folder / "cgroup.kill").write_text("1")

    def killed_for_ram(self, limit_mib: int | None) -> Stop | None:
        """The exit code cannot tell, since the kernel's SIGKILL looks like anyone's."""
        events = {}
        with suppress(OSError):
            lines = (self.folder / "memory.events").read_text().splitlines()
            events = {name: int(number) for name, number in map(str.split, lines)}
        if not events.get("oom_kill"):
            return None
        if limit_mib and events.get("oom"):
            return out_of_ram(limit_mib)
        message = "was killed when the machine ran out of host RAM: give jobs --ram, so that they wait for room"
        return Stop(reason=Reason.OUT_OF_RAM, message=message)

    def remove(self) -> bool:
        """Whether it is gone, so that the next job can have a new one."""
        with suppress(OSError):
            os.rmdir(self.folder)
        return not self.folder.exists()
