"""How an attempt ended, in words, and whether the job goes back to the queue."""

import math
import signal
from dataclasses import dataclass

from gpuq.caps.diagnosis import diagnose, tried_bytes
from gpuq.execution.out_of_memory import NEAR_CAP, could_have_more, explain
from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import NONE_DROPPED, Job, Result, Stop
from gpuq.models.lifecycle import requeued
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage
from gpuq.text import printable
from gpuq.units import MAX_MIB, MIB, format_duration, format_size

# A restart can overwrite checkpoints, so gpuq chooses one only when little is at stake.
MAX_RESTARTS = 3
RESTART_WITHIN_S = 30 * 60
OTHER_BUILD = "install a build that has them (for a GTX 1080 Ti, PyTorch 2.14 or older built for cu126)"

_RETRIABLE = {Reason.ERROR, Reason.LOST, Reason.TIMEOUT, Reason.GPU_FAULT, Reason.CROWDED_OUT}


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How the job's first process ended, as its parent saw it."""

    code: int  # negative after a signal
    seconds: float
    stop: Stop | None = None
    log_tail: str = ""
    error: str = ""  # the exception that ended a process, for a script that sends its output elsewhere
    background: str | None = None  # the program that the code is from, if the first process itself exited with 0


def classify_exit(job: Job, exit: Exit, control: ControlFile, usage: Usage) -> Result:
    job = job if control.retries is None else job.but(retries=control.retries)
    job = job.with_attempt(job.attempt.but(usage=usage, reserved_mib=control.reserved_mib or job.attempt.reserved_mib))
    code = exit.code if exit.code >= 0 else 128 - exit.code
    # A job can ask to be requeued while it is stopped for its time limit, or exit before its worker has heard.
    asked = control.stop if control.stop and (control.saved or control.stop.reason is Reason.REQUEUED) else None
    if stop := asked or exit.stop:
        return _failure(job, stop.reason, stop.message, exit.seconds).but(exit_code=code)
    if not code:
        return _after_clean_exit(job, exit, control)
    reason, message = _cause(job, exit, control, usage)
    if exit.background:
        message = f"{printable(exit.background)}, left running in the background: {message}"
    return _failure(job, reason, message, exit.seconds).but(exit_code=code)


def _after_clean_exit(job: Job, exit: Exit, control: ControlFile) -> Result:
    """The exit code stands, unless it hides that gpuq's guess was too small."""
    failure = job.attempt.usage.out_of_memory
    if not (failure and job.attempt.gpus):
        return Result(state=State.SUCCEEDED, exit_code=0)
    reason, message = explain(job, control.crowded_by, 0)
    result = _failure(job, reason, message, exit.seconds).but(exit_code=0)
    if job.resources.auto_mem and result.again in ("restart", "hold") and not failure.went_on:
        return result
    return Result(state=State.SUCCEEDED, exit_code=0, message=f"it exited with 0, but one of its processes {message}")


def killed_after_grace(result: Result, grace_s: float) -> Result:
    sent = "its signal" if result.again == "requeue" else "SIGTERM"
    killed = f"killed {format_duration(grace_s)} after {sent}, so what it was saving may be half written"
    return result.but(message=f"{result.message}; {killed}: --grace gives it longer")


def timed_out(limit_s: float) -> Stop:
    return Stop(reason=Reason.TIMEOUT, message=f"reached its time limit of {format_duration(limit_s)}")


def out_of_ram(limit_mib: int) -> Stop:
    message = f"went over its {format_size(limit_mib)} of host RAM: ask for more with --ram"
    return Stop(reason=Reason.OUT_OF_RAM, message=message)


def cut_short(job: Job, stop: Stop, seconds: float) -> Result:
    """For an attempt with no exit code: one that never started, or that nobody saw end."""
    return _failure(job, stop.reason, stop.message, seconds)


def _cause(job: Job, exit: Exit, control: ControlFile, usage: Usage) -> tuple[Reason, str]:
    if control.gpu_fault:
        return Reason.GPU_FAULT, control.gpu_fault
    limit_mib = job.attempt.reserved_mib or min(job.attempt.capacities_mib, default=math.inf)
    near_cap = bool(control.crowded_by) or (usage.peak_mem_mib or 0) >= NEAR_CAP * limit_mib
    reported = usage.out_of_memory and not usage.out_of_memory.went_on
    reason = Reason.OUT_OF_MEMORY if reported else diagnose(exit.log_tail, near_cap) or diagnose(exit.error, near_cap)
    if reason is Reason.OUT_OF_RAM:
        return reason, "ran out of host RAM, not GPU memory: load less at once, or use fewer loader processes"
    if reason is Reason.UNSUPPORTED_GPU:
        return reason, f"its framework was built with no kernels for this GPU: {OTHER_BUILD}"
    if reason is Reason.OUT_OF_MEMORY and job.attempt.gpus:
        return explain(job, control.crowded_by, min(math.ceil((tried_bytes(exit.log_tail) or 0) / MIB), MAX_MIB))
    if exit.code < 0:
        return Reason.ERROR, f"killed by signal {-exit.code} ({signal.strsignal(-exit.code)})"
    return Reason.ERROR, f"exit code {exit.code}"


def times_again(job: Job, kind: str) -> int:
    return sum(attempt.result is not None and attempt.result.again == kind for attempt in job.attempts)


def _failure(job: Job, reason: Reason, message: str, seconds: float) -> Result:
    if reason is Reason.CANCELLED:
        return Result(state=State.CANCELLED, reason=reason, message=message)
    result = Result(state=State.FAILED, reason=reason, message=message)
    if job.holder:  # only its client can start it
        return result
    if reason in (Reason.PREEMPTED, Reason.REQUEUED):
        return requeued(Stop(reason=reason, message=message))
    continued = times_again(job, "continue") + (job.dropped or NONE_DROPPED).continuations
    if reason is Reason.TIMEOUT and continued < (job.continuations or 0):
        return result.but(again="continue")
    too_small = reason is Reason.OVER_RESERVATION or (reason is Reason.OUT_OF_MEMORY and could_have_more(job.attempt))
    outgrown = job.resources.auto_mem and too_small
    blameless = outgrown or reason in (Reason.CROWDED_OUT, Reason.GPU_FAULT)
    restarts = times_again(job, "restart")
    resumes = job.retries or job.continuations or job.resources.preemptible
    if blameless and job.may_restart and restarts < MAX_RESTARTS and (seconds < RESTART_WITHIN_S or resumes):
        return result.but(again="restart")
    if reason in _RETRIABLE and times_again(job, "retry") < job.retries:
        return result.but(again="retry")
    if not blameless:
        return result
    why = f"{restarts} restarts" if restarts >= MAX_RESTARTS else format_duration(seconds)
    message = f"{message}; after {why} it is not restarted unasked"
    # It asked for a whole GPU, and it was gpuq that put it beside a paused job.
    guest = reason is Reason.CROWDED_OUT and job.attempt.reserved_mib is None and job.attempt.usage.shared
    if outgrown or guest:
        return result.but(again="hold", message=f"{message}: `gpuq release {job.id}` runs it again with more")
    return result.but(message=f"{message}: run `gpuq rerun {job.id}`")
