"""What the daemon knows of one running attempt."""

import math
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuq.daemon.ram_meter import RamMeter
from gpuq.execution.attempt_files import StageFile
from gpuq.execution.cgroup import JobCgroup
from gpuq.host.accounts import group_names
from gpuq.host.processes import Process, ProcessTable
from gpuq.models.attempt_files import ControlFile, LaunchFile
from gpuq.models.job import Job
from gpuq.models.usage import Share
from gpuq.scheduler.snapshot import RunningJob, Signature


@dataclass(kw_only=True)
class RunningAttempt:
    job: Job
    signature: Signature
    claim: StageFile
    control: ControlFile
    launch: LaunchFile | None  # None if its file is gone
    # These times are on the monotonic clock.
    offered_at: float = field(default_factory=time.monotonic)
    sampled_at: float = field(default_factory=time.monotonic)
    crowded_at: float = -math.inf
    kill_at: float = math.inf  # only once its worker is gone
    overusing_since: float | None = None
    uncapped: dict[int, tuple[str, float]] = field(default_factory=dict)  # by pid: its name, and when first seen
    orphaned: bool = False
    cuda_checked: bool = False  # since it was slow to use its GPUs
    had_members: bool = False  # in the last sample
    members: list[Process] = field(default_factory=list)
    shares: Mapping[int, Share] = field(default_factory=dict)
    capped: Mapping[int, int] = field(default_factory=dict)  # by card, how many of its processes have a cap
    ram: RamMeter = field(default_factory=RamMeter)

    def find_members(self, table: ProcessTable) -> None:
        worker, leader = self.claim.worker, self.claim.leader
        if worker and leader and not self.orphaned:
            members = table.descendants(worker.pid)
            if worker.alive:
                self.members = members
                return
        # With no worker to collect them, orphans are known by cgroup, by session, or from when they were last seen.
        seen = [process.id.pid for process in self.members if process.id.alive]
        contained = cgroup.pids() if (cgroup := self._cgroup) else []
        self.members = table.trees([*contained, *seen, *(table.session(leader) if leader else ())])

    def kill_members(self) -> None:
        if cgroup := self._cgroup:
            cgroup.kill()
        for process in self.members:
            process.id.signal(signal.SIGKILL)

    @property
    def _cgroup(self) -> JobCgroup | None:
        return JobCgroup.of_worker(self.claim.worker) if self.claim.worker else None

    def as_running(self, warm_after_s: float) -> RunningJob:
        job, attempt, usage = self.job, self.job.attempt, self.control.usage
        return RunningJob(
            id=job.id,
            user=job.account.name,
            groups=group_names(job.account),
            resources=job.resources,
            signature=self.signature,
            started_at=attempt.started_at,
            gpus=attempt.gpus,
            reserved_mib=attempt.reserved_mib,
            used_mib={card: share.mib for card, share in self.shares.items() if share.mib is not None},
            util={card: share.load for card, share in self.shares.items() if share.load is not None},
            capped=self.capped,
            ram_mib=self.ram.mib,
            warm_peak_mib=usage.peak_mem_mib if usage.steady_s >= warm_after_s else None,
            sweep=job.sweep,
        )
