"""How jobs, sweeps, GPUs and reports are put into words, wherever they are shown."""

import time

from gpuq.models.bookings import BookingView
from gpuq.models.request import Resources
from gpuq.models.states import Reason, State
from gpuq.models.views import AttemptView, GpuView, HostView, JobLine, Member, OutsiderView, Status, SweepView
from gpuq.text import count, name_gpus
from gpuq.units import format_duration, format_room, format_size
lazy from gpuq.models.accounting import Report, ReportLine
lazy from gpuq.moments import format_period

UNKNOWN = "?"
LONGEST_HOST = 12
NO_JOBS = "No jobs. Queue one with: gpuq submit --mem 8G python train.py"
REPORT_HEADINGS = ("Reserved", "Used", "Idle", "Outside", "Jobs", "Failed", "Mean wait")
# Every job is unmeasured until its first sample, so a share below this is not worth a note.
NOTABLE_UNMEASURED_SHARE = 0.01


def size(mib: int | None) -> str:
    return UNKNOWN if mib is None else format_size(mib)


def room(mib: int | None) -> str:
    return UNKNOWN if mib is None else format_room(mib)


def free(gpu: GpuView) -> str:
    return "kept" if kept(gpu) and gpu.room_mib else room(gpu.room_mib)


def open_room_mib(gpu: GpuView) -> int | None:
    """What any new job could be given."""
    return gpu.room_mib and (0 if kept(gpu) else gpu.room_mib)


def most_room(status: Status) -> str:
    rooms = list(map(open_room_mib, status.gpus))
    return room(max((mib for mib in rooms if mib is not None), default=None if rooms else 0))


def kept(gpu: GpuView) -> str | None:
    """Whom the card's room is for, if not for anyone."""
    if gpu.booked_by:
        return f"booked by {gpu.booked_by}"
    return f"kept for job {gpu.kept_for}" if gpu.kept_for else None


def booking(view: BookingView) -> str:
    where = name_gpus(view.gpus) + (f" of {host(view.host)}" if view.host else "")
    return f"Booking {view.id}: {view.user} has {where}, {format_period(view.begins_at, view.ends_at)}"


def bookings(status: Status, most: int) -> list[str]:
    more = len(status.bookings) - most
    return [*map(booking, status.bookings[:most]), *[f"and {more:,} more: `gpuq book` lists them"] * (more > 0)]


def peak(subject: JobLine | AttemptView | Member) -> str:
    """A plus marks a peak that is partial."""
    return size(subject.peak_mem_mib) + "+" * (subject.peak_partial and subject.peak_mem_mib is not None)


def peak_in_words(subject: JobLine | AttemptView) -> str:
    if subject.peak_mem_mib is None:
        return "unknown"
    return "at least " * subject.peak_partial + size(subject.peak_mem_mib)


def place_in_line(place: int | None) -> str:
    return f"{place:,}" if place else "-"


def percent(util: float | None) -> str:
    return UNKNOWN if util is None else f"{util:.0f}%"


def request(resources: Resources) -> str:
    if not resources.gpus:
        return "no GPU"
    if not (resources.mem_mib or resources.auto_mem):
        return count(resources.gpus, "GPU")
    each = size(resources.mem_mib) if resources.mem_mib else "auto"
    return each if resources.gpus == 1 else f"{resources.gpus} x {each}"


def memory(job: JobLine) -> str:
    """What it uses now, or its peak once it has ended, against its reservation."""
    if not job.gpus:
        return "-"
    return (
        f"{peak(job) if job.ended_at else size(job.mem_mib)} of {size(job.reserved_mib) if job.reserved_mib else 'all'}"
    )


def run_time(job: JobLine, now: float) -> str:
    """Pauses are left out, as they are from its time limit."""
    return format_duration((job.ended_at or now) - job.started_at - (job.paused_s or 0)) if job.started_at else "-"


def result(job: JobLine | Member) -> str:
    if job.reason is Reason.ERROR:
        return f"{job.state} (exit {job.exit_code})"
    return f"{job.state} ({job.reason})" if job.reason and job.reason is not Reason.CANCELLED else job.state


def warning(job: JobLine) -> str | None:
    """What is wrong with a running job, if anything."""
    if job.paused:
        return job.message or "paused"
    return job.message or (f"GPU idle for {format_duration(job.idle_s)}" if job.idle_s else None)


def ended_count(sweep: SweepView) -> int:
    return sum(number for state, number in sweep.counts.items() if state.ended)


def share_run(sweep: SweepView) -> str:
    """How much of it has run to an end. A cancelled job has not."""
    return percent(100 * sum(sweep.counts.get(state, 0) for state in (State.SUCCEEDED, State.FAILED)) // sweep.size)


def progress(sweep: SweepView) -> str:
    others = (State.FAILED, State.CANCELLED, State.RUNNING, State.HELD)
    parts = [f"{sweep.counts[state]:,} {state}" for state in others if sweep.counts.get(state)]
    return ", ".join([f"{sweep.counts.get(State.SUCCEEDED, 0):,}/{sweep.size:,} succeeded", *parts])


def sweep_note(sweep: SweepView) -> str:
    return progress(sweep) + sweep_wait(sweep)


def sweep_wait(sweep: SweepView) -> str:
    place = f"; next at place {sweep.place:,}" if sweep.place else ""
    return place + (f"; {sweep.message}" if sweep.message and not sweep.ended_at else "")


def outsider(process: OutsiderView) -> str:
    owner, pid = f"{process.user}: " if process.user else "", f" (pid {process.pid})" if process.pid else ""
    return f"{owner}{process.what}{pid} {size(process.mib)}"


def outsiders(gpu: GpuView) -> list[str]:
    return [outsider(process) for process in sorted(gpu.outsiders, key=lambda process: -(process.mib or 0))]


def model(gpu: GpuView) -> str:
    return gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def sensors(gpu: GpuView) -> list[str]:
    readings = (gpu.temperature_c, "°C"), (gpu.power_w, "W")
    return [f"{value}{unit}" for value, unit in readings if value is not None]


def gpu_list(job: JobLine) -> str:
    """Writes three or more consecutive GPUs as a range, since a list of sixteen would fill a line."""
    first, last = min(job.gpus, default=0), max(job.gpus, default=0)
    if len(job.gpus) == last - first + 1 > 2:
        return f"{first}-{last}"
    return ",".join(map(str, job.gpus)) or "-"


def host(name: str) -> str:
    """Shortens a long name in the middle, since a lab's host names mostly differ at the end."""
    return name if len(name) <= LONGEST_HOST else f"{name[:5]}…{name[6 - LONGEST_HOST :]}"


def host_note(view: HostView) -> str:
    """What is shown for a host that has no GPUs to list."""
    return view.silence or "no GPU"


def card(gpu: GpuView) -> str:
    return f"{host(gpu.host)}:{gpu.index}" if gpu.host else str(gpu.index)


def place(job: JobLine) -> str:
    """Where a running job is."""
    if not job.host:
        return gpu_list(job)
    return f"{host(job.host)}:{gpu_list(job)}" if job.gpus else host(job.host)


def preemptible(job: JobLine) -> str:
    """A mark for lists."""
    return "preemptible" if job.resources.preemptible else ""


def why(job: JobLine) -> str:
    """Why a job waits."""
    return f"on {host(job.host)}: {job.message}" if job.host else job.message or ""


def state(job: JobLine) -> str:
    """With its place in line, or how it ended."""
    if job.paused:
        return job.message or "paused"
    return f"{job.state} #{job.place}" if job.place else result_and_host(job)


def result_and_host(job: JobLine) -> str:
    where = f" on {host(job.host)}" if job.host and job.attempt else ""
    return result(job) + where + (f", attempt {job.attempt}" if job.attempt > 1 else "")


def busy(job: JobLine) -> str:
    return percent(job.util) if job.gpus else "-"


def paused_count(status: Status) -> int:
    return sum(job.paused for job in status.jobs)


def queue_size(status: Status) -> str:
    paused = f" ({number} paused)" if (number := paused_count(status)) else ""
    return f"{status.counts.get(State.RUNNING, 0):,} running{paused}, {status.waiting:,} waiting"


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def why_no_samples(job: JobLine) -> str:
    if not job.resources.gpus:
        return "it asks for no GPU"
    if not job.attempt:
        return "it never started" if job.ended_at else "it has not started"
    return "it ended before the first one" if job.ended_at else "the first one is not taken yet"


def _hours(value: float) -> str:
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def report_cells(line: ReportLine) -> list[str]:
    times = line.reserved_gpu_hours, line.used_gpu_hours, line.idle_gpu_hours, line.outside_gpu_hours
    wait = "-" if line.mean_wait_s is None else format_duration(line.mean_wait_s)
    return [*map(_hours, times), f"{line.started:,}", f"{line.failed:,}", wait]


def missing_hosts(report: Report) -> str | None:
    return f"No word from {', '.join(report.missing)}: the use there is left out." if report.missing else None


def report_notes(report: Report) -> list[str]:
    lines = [
        "Reserved, Used, Idle and Outside are GPU-hours.",
        "Reserved: half a card's memory for an hour is 0.5.",
        "Used: an hour at 30% utilisation is 0.3.",
        "Idle: reserved while the job did nothing on the card.",
        "Outside: held outside the queue, or by a job on a card that it was not given.",
    ]
    total = report.total
    if total.preemptible_gpu_hours >= 0.005:  # less would be printed as none
        hours = _hours(total.preemptible_gpu_hours)
        lines.append(f"Of Reserved, {hours} GPU-hours were preemptible, which count for less in fair share.")
    if total.unmeasured_gpu_hours > NOTABLE_UNMEASURED_SHARE * total.reserved_gpu_hours:
        unmeasured = _hours(total.unmeasured_gpu_hours)
        lines.append(f"The driver gave no figure for {unmeasured} reserved GPU-hours: Used and Idle omit them.")
    return lines
