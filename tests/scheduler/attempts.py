"""Job records, for the parts of the policy that judge an attempt."""

from typing import Any

from gpuq.models.job import Attempt, Job
from gpuq.models.request import Account, Command, Resources

from .lab import CAPACITY


def attempt(**changes: Any) -> Attempt:
    return Attempt(gpus=(0,), capacities_mib=(CAPACITY,), why="", boot_id="", started_at=0).but(**changes)


def job(reserved_mib: int | None = None, auto: bool = False, **changes: Any) -> Job:
    return Job(
        id=7,
        name="train.py",
        account=Account(name="ann", uid=1000, gid=1000, groups=()),
        resources=Resources(mem_mib=None if auto else reserved_mib, auto_mem=auto),
        command=Command(argv=("train.py",), folder="/", umask=0, log_folder="/"),
        environment="",
        submitted_at=0,
        queued_at=0,
        attempts=(attempt(reserved_mib=reserved_mib),),
    ).but(**changes)
