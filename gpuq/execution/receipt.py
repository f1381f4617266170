"""The lines with which gpuq opens and closes an attempt's part of the log."""

from collections.abc import Sequence

from gpuq.execution.advice import advise
from gpuq.models.job import Attempt, Job
from gpuq.models.states import Reason
from gpuq.text import name_gpus
from gpuq.units import format_duration, format_size


def opening_lines(job: Job, changed: Sequence[int]) -> list[str]:
    lines = edit_notes(job, changed)
    if len(job.attempts) == 1:
        return lines
    room = f" with {format_size(job.attempt.reserved_mib)}" if job.attempt.reserved_mib else ""
    return [f"job {job.id}, attempt {len(job.attempts)}, on {name_gpus(job.attempt.gpus)}{room}", *lines]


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


def closing_lines(job: Job, now: float) -> list[str]:
    """The last gives the result, the time, and the peak against the request."""
    attempt, result = job.attempt, job.attempt.result
    assert result
    lines = list(attempt.notes)
    if attempt.gpus and (figures := _figures(attempt, now)):
        lines.append(figures)
    if advice := advise(job.resources, attempt, now):
        lines.append(f"advice: {advice}")
    ending = str(result.state)
    if result.reason is Reason.ERROR:
        ending += f" ({result.message})"
    elif result.reason:
        lines.append(str(result.message))
        ending += "" if result.reason is Reason.CANCELLED else f" ({result.reason})"
    again = "; queued again" if result.again else ""
    took = format_duration(attempt.seconds(now))
    return [*lines, f"job {job.id} {ending} after {took}; {_peak(job)}{again}"]


def gpu_hours(attempt: Attempt, now: float) -> float:
    return attempt.share * attempt.seconds(now) / 3600


def _peak(job: Job) -> str:
    attempt = job.attempt
    if not attempt.gpus:
        return "no GPU"
    peak_mib = attempt.usage.peak_mem_mib
    peak = "peak unknown" if peak_mib is None else f"peak {format_size(peak_mib)}"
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
