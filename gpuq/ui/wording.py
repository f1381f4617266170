"""How jobs and sweeps are put into words, wherever they are shown."""

import time

from gpuq.models.request import Resources
from gpuq.models.states import Reason, State
from gpuq.models.views import GpuView, HostView, JobLine, Member, OutsiderView, Status, SweepView
from gpuq.text import count
from gpuq.units import format_duration, format_size

UNKNOWN = "?"
LONGEST_HOST = 12
NO_JOBS = "No jobs. Queue one with: gpuq submit --mem 8G python train.py"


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


def result(job: JobLine | Member) -> str:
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


def sweep_note(sweep: SweepView) -> str:
    return progress(sweep) + (f"; {sweep.message}" if sweep.message and not sweep.ended_at else "")


def outsider(process: OutsiderView) -> str:
    owner, pid = f"{process.user}: " if process.user else "", f" (pid {process.pid})" if process.pid else ""
    return f"{owner}{process.what}{pid} {size(process.mib)}"


def outsiders(gpu: GpuView) -> list[str]:
    return [outsider(process) for process in sorted(gpu.outsiders, key=lambda process: -process.mib)]


def model(gpu: GpuView) -> str:
    return gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def sensors(gpu: GpuView) -> list[str]:
    readings = (gpu.temperature_c, "°C"), (gpu.power_w, "W")
    return [f"{value}{unit}" for value, unit in readings if value is not None]


def gpu_list(job: JobLine) -> str:
    """Three or more in a row are a range, since sixteen would fill a line."""
    first, last = min(job.gpus, default=0), max(job.gpus, default=0)
    if len(job.gpus) == last - first + 1 > 2:
        return f"{first}-{last}"
    return ",".join(map(str, job.gpus)) or "-"


def host(name: str) -> str:
    """Cut in the middle, since a lab's names mostly differ at the end."""
    return name if len(name) <= LONGEST_HOST else f"{name[:5]}…{name[6 - LONGEST_HOST :]}"


def host_note(view: HostView) -> str:
    """In place of the cards of a host that has none."""
    return view.silence or "no GPU"


def card(gpu: GpuView) -> str:
    return f"{host(gpu.host)}:{gpu.index}" if gpu.host else str(gpu.index)


def place(job: JobLine) -> str:
    """Of a job that runs."""
    if not job.host:
        return gpu_list(job)
    return f"{host(job.host)}:{gpu_list(job)}" if job.gpus else host(job.host)


def why(job: JobLine) -> str:
    """Of a job that waits."""
    return f"on {host(job.host)}: {job.message}" if job.host else job.message or ""


def result_and_host(job: JobLine) -> str:
    return result(job) + (f" on {host(job.host)}" if job.host and job.attempt else "")


def busy(job: JobLine) -> str:
    return percent(job.util) if job.gpus else "-"


def queue_size(status: Status) -> str:
    return f"{status.counts.get(State.RUNNING, 0):,} running, {status.waiting:,} waiting"


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def why_no_samples(job: JobLine) -> str:
    if not job.resources.gpus:
        return "it asks for no GPU"
    if not job.attempt:
        return "it never started" if job.ended_at else "it has not started"
    return "it ended before the first one" if job.ended_at else "the first one is not taken yet"
