"""Converts job records into the scheduler's inputs."""

import math
import zlib

from gpuq.execution.exit_classification import times_again
from gpuq.execution.out_of_memory import outgrown_mib
from gpuq.host.accounts import group_names
from gpuq.models.job import NONE_DROPPED, Job
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.estimator import SAID_SHORT_S, RunStats, signature_of
from gpuq.scheduler.snapshot import Signature, WaitingJob


def signature(job: Job) -> Signature:
    return signature_of(job.account.name, job.command.folder, job.command.argv, code_version(job))


def code_version(job: Job) -> str:
    """A digest of the script and the configuration files that its command names, as they were at the submit."""
    # A rerun has no checksums, and its code has probably been edited.
    sums = [job.submitted_at if file.checksum is None else file.checksum for file in job.command.watched]
    return f"{zlib.crc32(repr(sums).encode()):08x}" if sums else ""


def as_waiting(job: Job, sweep: Sweep | None) -> WaitingJob:
    return WaitingJob(
        id=job.id,
        user=job.account.name,
        groups=group_names(job.account),
        resources=job.resources,
        signature=signature(job),
        since=job.free_at,
        priority=job.priority,
        front=job.front,
        sweep=job.sweep,
        max_running=sweep.max_running if sweep else None,
        failed_at_mib=max(filter(None, map(outgrown_mib, job.attempts)), default=None),
        restarts=times_again(job, "restart") + times_again(job, "hold"),
        may_guess=job.may_restart and not any(attempt.short and attempt.interrupted for attempt in job.attempts),
    )


def run_stats_of(job: Job) -> RunStats | None:
    """The measurements of the last attempt, if its command ran, together with those of the attempts that it resumed."""
    attempt, usage = job.attempt, job.attempt.usage
    assert attempt.result and attempt.ended_at
    # An adopted job's beginning was not seen.
    if attempt.result.exit_code is None or attempt.interrupted or job.command.attached == "adopted":
        return None
    resumed = [each for each in job.attempts if each.interrupted]
    fullest = max([attempt, *resumed], key=lambda each: each.usage.need_mib or 0)
    earlier_s = sum(each.run_s(0) for each in resumed) + (job.dropped or NONE_DROPPED).seconds
    return RunStats(
        signature=signature(job),
        gpus=len(attempt.gpus),
        seconds=attempt.run_s(attempt.ended_at) + earlier_s,
        succeeded=attempt.result.state is State.SUCCEEDED,
        need_mib=None if usage.ran_out or fullest.peak_is_partial(attempt.ended_at) else fullest.usage.need_mib,
        early_need_mib=usage.early_need_mib,
        reserved_mib=attempt.reserved_mib,
        pausable=usage.framework is not None and usage.framework.framework == "PyTorch",
        said_short=(job.resources.time_s or math.inf) <= SAID_SHORT_S,
        context_mib=usage.framework.context_mib if usage.framework else None,
        util=max([attempt, *resumed], key=lambda each: each.seconds(0)).usage.mean_util,
        out_of_memory_at_mib=outgrown_mib(attempt),
    )
