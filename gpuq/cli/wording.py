"""How jobs and sweeps are put into words, wherever they are shown."""

from gpuq.records.request import Resources
from gpuq.records.states import Reason, State
from gpuq.records.views import GpuView, JobLine, SweepView
from gpuq.text import count
from gpuq.units import format_duration, format_size

UNKNOWN = "?"


def size(mib: int | None) -> str:
    return UNKNOWN if mib is None else format_size(mib)


def percent(util: float | None) -> str:
    return UNKNOWN if util is None else f"{util:.0f}%"


def request(resources: Resources) -> str:
    if not resources.gpus:
        return "no GPU"
    if not (resources.mem_mib or resources.auto_mem):
        return count(resources.gpus, "GPU")
    each = size(resources.mem_mib) if resources.mem_mib else "auto"
    return each if resources.gpus == 1 else f"{resources.gpus} x {each}"


def against_reservation(mib: int | None, job: JobLine) -> str:
    if not job.gpus:
        return "-"
    return f"{size(mib)} of {size(job.reserved_mib) if job.reserved_mib else 'all'}"


def run_time(job: JobLine, now: float) -> str:
    return format_duration((job.ended_at or now) - job.started_at) if job.started_at else "-"


def result(job: JobLine) -> str:
    if job.reason is Reason.ERROR:
        return f"{job.state} (exit {job.exit_code})"
    return f"{job.state} ({job.reason})" if job.reason and job.reason is not Reason.CANCELLED else job.state


def warning(job: JobLine) -> str | None:
    """About a running job."""
    return job.message or (f"GPU idle for {format_duration(job.idle_s)}" if job.idle_s else None)


def ended_count(sweep: SweepView) -> int:
    return sum(number for state, number in sweep.counts.items() if state.ended)


def progress(sweep: SweepView) -> str:
    others = (State.FAILED, State.CANCELLED, State.RUNNING, State.HELD)
    parts = [f"{sweep.counts[state]:,} {state}" for state in others if sweep.counts.get(state)]
    return ", ".join([f"{sweep.counts.get(State.SUCCEEDED, 0):,}/{sweep.size:,} succeeded", *parts])


def outsiders(gpu: GpuView) -> list[str]:
    return [
        f"{f'{outsider.user}: ' if outsider.user else ''}{outsider.what}"
        f"{f' (pid {outsider.pid})' if outsider.pid else ''} {size(outsider.mib)}"
        for outsider in sorted(gpu.outsiders, key=lambda outsider: -outsider.mib)
    ]
