"""How an attempt ended, in words, and whether the job goes back to the queue."""

import math
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass

from gpuq.models.attempt_files import ControlFile
from gpuq.models.job import NONE_DROPPED, Job, Result, Stop
from gpuq.models.lifecycle import requeued
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage
from gpuq.text import printable
from gpuq.units import format_duration, format_size

# A restart can overwrite checkpoints, so gpuq chooses one only when little is at stake.
MAX_RESTARTS = 3
RESTART_WITHIN_S = 30 * 60
# An error that a script caught and got over is followed by more output than this.
LAST_LINES = 60
# Of what a job may hold. A workspace that did not fit can be a large part of the rest.
NEAR_CAP = 0.75
OTHER_BUILD = "install a build that has them (for a GTX 1080 Ti, PyTorch 2.14 or older built for cu126)"

_NOT_A_FAILURE = re.compile(r"this is not a failure|\bW tensorflow|^W\d{4} |Warning:|^\W*(\w+\W+){0,8}WARN(ING)?\b")
_SIGNS = {
    Reason.OUT_OF_RAM: r"DefaultCPUAllocator: (can't allocate|not enough) memory|^\S*(?<!OutOf)MemoryError\b"
    r"|std::bad_alloc|OOM when allocating tensor.*by allocator (mkl)?cpu",
    Reason.OUT_OF_MEMORY: r"CUDA out of memory|CUDA (driver )?error: out of memory|CU[A-Z]+_STATUS_ALLOC_FAILED"
    r"|OOM when allocating tensor|Dst tensor is not initialized|cudaErrorMemoryAllocation|would exceed allowed memory"
    r"|(RESOURCE_EXHAUSTED|Resource exhausted|ResourceExhaustedError).*([Oo]ut of memory|[Ff]ailed to allocate)"
    r"|^failed to allocate memory|Out of memory (allocating|while trying to allocate)|^torch\.(cuda\.)?OutOfMemoryError"
    r"|is less than desired GPU memory utilization",
    Reason.UNSUPPORTED_GPU: r"no kernel image is available",
}
# Libraries say these when they find no room for a workspace or a handle, and for other causes too.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"Unable to find a valid cuDNN algorithm|(FIND|GET) was unable to find an engine|No algorithm worked"
    r"|Failed to get convolution algorithm|DNN library initialization failed|ResourceExhaustedError"
    r"|CU(BLAS|DNN)_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)"
)
# TensorFlow raises ResourceExhaustedError for these too.
_OTHER_RESOURCE = re.compile(r"No space left on device|Disk quota exceeded|Too many open files|File too large")
_ANOTHER_ERROR = re.compile(r"^[\w.]+(Error|Exception)(:|$)")
_RELAYED_ERROR = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")
# JAX prints a list of its largest buffers under the error, and a note under that.
_JAX_REPORT = re.compile(r"^BufferAssignment (OOM Debugging|stats)|^Peak buffers:")
_JAX_REPORT_LINE = re.compile(r"^\s|^$|^-+$|^For simplicity, JAX has removed")
_TRIED = re.compile(r"(?:Tried to allocate|Requested +:) ([0-9]{1,9}(?:\.[0-9]+)?) ([MG])iB")
_RANK = re.compile(r"^\[rank\d+\]: ")
_RETRIABLE = {Reason.ERROR, Reason.LOST, Reason.TIMEOUT, Reason.GPU_FAULT, Reason.CROWDED_OUT}


@dataclass(frozen=True, kw_only=True)
class Exit:
    """How the job's first process ended, as its parent saw it."""

    code: int  # negative after a signal
    seconds: float
    stop: Stop | None = None
    log_tail: str = ""
    background: str | None = None  # the program that the code is from, if the first process itself exited with 0


def diagnose(log_tail: str, near_cap: bool = False) -> Reason | None:
    """Goes by the last error, since scripts catch these and carry on."""
    lines = _without_jax_reports(_RANK.sub("", line[:2000]) for line in log_tail.splitlines())
    # A launcher adds a long report of its own under the error of the process that failed.
    relayed = any(_RELAYED_ERROR.search(line) for line in lines)
    for line in reversed(lines if relayed else lines[-LAST_LINES:]):
        if _NOT_A_FAILURE.search(line):
            continue
        if _OTHER_RESOURCE.search(line):
            return None
        for reason, sign in _SIGNS.items():
            if re.search(sign, line):
                return reason
        if near_cap and _PERHAPS_OUT_OF_MEMORY.search(line):
            return Reason.OUT_OF_MEMORY
        if _ANOTHER_ERROR.search(line) and not _RELAYED_ERROR.search(line) and not relayed:
            return None
    return None


def _without_jax_reports(lines: Iterable[str]) -> list[str]:
    kept, in_report = [], False
    for line in lines:
        in_report = bool(_JAX_REPORT.search(line) or (in_report and _JAX_REPORT_LINE.search(line)))
        if not in_report:
            kept.append(line)
    return kept


def classify_exit(job: Job, exit: Exit, control: ControlFile, usage: Usage) -> Result:
    job = job if control.retries is None else job.but(retries=control.retries)
    code = exit.code if exit.code >= 0 else 128 - exit.code
    # A job can ask to be requeued while it is stopped for its time limit, or exit before its worker has heard.
    asked = control.stop if control.stop and (control.saved or control.stop.reason is Reason.REQUEUED) else None
    if stop := asked or exit.stop:
        return _failure(job, stop.reason, stop.message, exit.seconds).but(exit_code=code)
    if not code:
        return Result(state=State.SUCCEEDED, exit_code=0)
    reason, message = _cause(job, exit, control, usage)
    if exit.background:
        message = f"{printable(exit.background)}, left running in the background: {message}"
    return _failure(job, reason, message, exit.seconds).but(exit_code=code)


def killed_after_grace(result: Result, grace_s: float) -> Result:
    killed = f"killed {format_duration(grace_s)} after SIGTERM, so what it was saving may be half written"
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
    reason = diagnose(exit.log_tail, near_cap)
    if reason is Reason.OUT_OF_RAM:
        return reason, "ran out of host RAM, not GPU memory: load less at once, or use fewer loader processes"
    if reason is Reason.UNSUPPORTED_GPU:
        return reason, f"its framework was built with no kernels for this GPU: {OTHER_BUILD}"
    if reason is Reason.OUT_OF_MEMORY and job.attempt.gpus:
        reserved_mib = job.attempt.reserved_mib
        if control.crowded_by and (usage.peak_mem_mib or 0) <= (reserved_mib or math.inf):
            return Reason.CROWDED_OUT, f"ran out of GPU memory because {control.crowded_by}"
        if reserved_mib is None:
            return reason, "ran out of memory with a whole GPU: use a smaller batch or model"
        return reason, f"ran out of GPU memory at {format_size(reserved_mib)}: {more_memory(job, usage, exit.log_tail)}"
    if exit.code < 0:
        return Reason.ERROR, f"killed by signal {-exit.code} ({signal.strsignal(-exit.code)})"
    return Reason.ERROR, f"exit code {exit.code}"


def more_memory(job: Job, usage: Usage, log_tail: str = "") -> str:
    """The request to try next."""
    tried_mib = sum(float(size) * (1024 if unit == "G" else 1) for size, unit in _TRIED.findall(log_tail)[-1:])
    needed_mib = max(1.5 * (job.attempt.reserved_mib or 0), 1.1 * ((usage.peak_mem_mib or 0) + tried_mib))
    gib = math.ceil(needed_mib / 1024)
    mem = f"{gib}G" if gib * 1024 <= min(job.attempt.capacities_mib) else "whole"
    if job.holder:
        return f"ask for --mem {mem}"
    return "it needs more" if job.resources.auto_mem else f"try `gpuq rerun {job.id} --mem {mem}`"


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
    outgrown = job.resources.auto_mem and (
        reason is Reason.OVER_RESERVATION or (reason is Reason.OUT_OF_MEMORY and job.attempt.reserved_mib is not None)
    )
    blameless = outgrown or reason in (Reason.CROWDED_OUT, Reason.GPU_FAULT)
    restarts = times_again(job, "restart")
    if blameless and restarts < MAX_RESTARTS and (seconds < RESTART_WITHIN_S or job.retries):
        return result.but(again="restart")
    if reason in _RETRIABLE and times_again(job, "retry") < job.retries:
        return result.but(again="retry")
    if not blameless:
        return result
    why = f"{restarts} restarts" if restarts >= MAX_RESTARTS else format_duration(seconds)
    command = f"gpuq rerun {job.id}" + (" --mem whole" if outgrown else "")
    return result.but(message=f"{message}; after {why} it is not restarted unasked: run `{command}`")
