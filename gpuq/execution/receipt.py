"""The lines with which gpuq opens and closes an attempt's part of the log, with advice where it is earned."""

import math
from collections.abc import Sequence

from gpuq.models.job import Attempt, Job
from gpuq.models.request import Resources
from gpuq.models.states import Reason, State
from gpuq.models.usage import CONCLUSIVE_S, Usage
from gpuq.text import count, name_gpus
from gpuq.units import format_duration, format_size


def opening_lines(job: Job, changed: Sequence[int]) -> list[str]:
    lines = edit_notes(job, changed)
    if len(job.attempts) == 1:
        return lines
    room = f" with {format_size(job.attempt.reserved_mib)}" if job.attempt.reserved_mib else ""
    return [f"job {job.id}, attempt {job.attempt_number}, on {name_gpus(job.attempt.gpus)}{room}", *lines]


def edit_notes(job: Job, changed: Sequence[int]) -> list[str]:
    """`changed` are places among the command's watched files."""
    notes = []
    for file in (file for place, file in enumerate(job.command.watched) if place in changed):
        name = file.path.removeprefix(f"{job.command.folder}/")
        if file.copied:
            notes.append(f"{name} changed after it was submitted; the job runs the copy made then")
        else:
            advice = "" if job.command.snapshot else " (--snapshot keeps the old)"
            notes.append(f"{name} changed while the job waited; the job runs the new version{advice}")
    return notes


def uncapped_notes(programs: Sequence[str]) -> list[str]:
    return [
        f"{program} has no cap, so it is stopped if it takes another job's room: gpuq caps PyTorch, TensorFlow, JAX "
        "and CuPy with their usual allocators, in a Python that keeps the job's environment and has no -E, -I or -S"
        for program in programs
    ]


def shared_file_notes(usage: Usage) -> list[str]:
    return [
        f"job {other} had {path} open for writing at the same time, so one may have written over the other"
        for path, other in usage.shared_files.items()
    ]


def pause_notes(usage: Usage) -> list[str]:
    if not usage.pauses:
        return []
    paused = f"paused {count(usage.pauses, 'time')}, for {format_duration(usage.paused_s)}"
    return [f"{paused}, which counts against neither its time limit nor its GPU-hours"]


def closing_lines(job: Job, now: float) -> list[str]:
    """The last gives the result, the time, and the peak against the request."""
    attempt, result = job.attempt, job.attempt.result
    assert result
    lines = [*attempt.notes, *shared_file_notes(attempt.usage)]
    lines += pause_notes(attempt.usage)
    if attempt.gpus and (figures := _figures(attempt, now)):
        lines.append(f"{figures}, charged as preemptible" if job.resources.preemptible else figures)
    if advice := advice_for(job, attempt, now):
        lines.append(f"advice: {advice}")
    ending = str(result.state)
    if attempt.interrupted:
        lines.append(str(result.message))
        ending = "was stopped"
    elif result.reason is Reason.ERROR:
        ending += f" ({result.message})"
    elif result.state is State.SUCCEEDED and result.message:
        lines.append(result.message)
    elif result.reason:
        lines.append(str(result.message))
        ending += "" if result.reason is Reason.CANCELLED else f" ({result.reason})"
    again = "; held" if attempt.held else "; queued again" if result.again else ""
    took = format_duration(attempt.seconds(now))
    return [*lines, f"job {job.id} {ending} after {took}; {_peak(job, now)}{again}"]


def gpu_hours(attempt: Attempt, now: float) -> float:
    return attempt.share * attempt.run_s(now) / 3600


def _peak(job: Job, now: float) -> str:
    attempt = job.attempt
    if not attempt.gpus:
        return "no GPU"
    peak_mib = attempt.usage.peak_mem_mib
    at_least = "at least " * attempt.peak_is_partial(now)
    peak = "peak unknown" if peak_mib is None else f"peak {at_least}{format_size(peak_mib)}"
    if attempt.reserved_mib is None:
        return f"{peak} of a whole GPU"
    return f"{peak} of {format_size(attempt.reserved_mib)} {'estimated' if job.resources.auto_mem else 'asked'}"


def _figures(attempt: Attempt, now: float) -> str | None:
    usage = attempt.usage
    parts = []
    if usage.framework:
        parts.append(f"{usage.framework.framework} tensors peaked at {format_size(usage.framework.tensors_mib)}")
    if usage.mean_util is not None:
        parts.append(f"GPU {usage.mean_util:.0f}% busy")
    if parts and usage.peak_ram_mib:
        parts.append(f"host RAM {format_size(usage.peak_ram_mib)}")
    return "; ".join([*parts, f"{gpu_hours(attempt, now):.2f} GPU-hours"]) if parts else None


STARVED_UTIL = 20
PEGGED_CORE = 0.9
MARGIN = 1.15


def advice_for(job: Job, attempt: Attempt, now: float) -> str | None:
    """Advice on the latest attempt. It must also hold for the earlier ones, and for time that nobody watched."""
    attempts = (*job.attempts[:-1], attempt)
    if any(each.peak_is_partial(now) for each in attempts):
        return None
    fullest = max(reversed(attempts), key=lambda each: each.usage.peak_mem_mib or 0)
    advice = advise(job.resources, attempt, now)
    return advice if advice == advise(job.resources, attempt.but(usage=fullest.usage), now) else None


def advise(resources: Resources, attempt: Attempt, now: float) -> str | None:
    usage = attempt.usage
    if not attempt.gpus or usage.watched_s < CONCLUSIVE_S:
        return None
    touched = sum(gpu.peak_mib > 0 for gpu in usage.gpus.values())
    if not touched and not usage.framework:
        return "it never touched its GPU: move the model to the GPU, or submit it with --gpus 0"
    if 0 < touched < len(attempt.gpus):
        return f"it asked for {len(attempt.gpus)} GPUs and used {touched}: --gpus {touched} would have done"
    util = usage.mean_util
    if util is not None and util < STARVED_UTIL and usage.cpu_s >= PEGGED_CORE * attempt.run_s(now):
        return f"its GPU was {util:.0f}% busy while a CPU core was pegged: feed it faster, with more loader workers"
    succeeded = attempt.result is not None and attempt.result.state is State.SUCCEEDED
    if not succeeded or resources.auto_mem or usage.ran_out or not usage.need_mib:
        return None
    enough_mib = 1024 * math.ceil(usage.need_mib * MARGIN / 1024)
    if enough_mib <= 0.7 * (attempt.reserved_mib or min(attempt.capacities_mib)):
        return f"--mem {format_size(enough_mib)} would have done, and would start sooner"
    return None
