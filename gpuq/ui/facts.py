"""All that is shown of one job or sweep, as labelled lines."""

import shlex
import time
from collections.abc import Iterator, Sequence

from gpuq.models.job import ANY_HOST
from gpuq.models.request import Resources
from gpuq.models.states import Reason, State
from gpuq.models.views import AttemptView, JobView, Member, SweepView
from gpuq.text import count, name_gpus, printable
from gpuq.ui import wording
from gpuq.units import format_duration

Facts = Iterator[tuple[str, str | Sequence[str] | None]]
MAX_LISTED_IDS = 20


def _clock(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _asked(resources: Resources) -> str:
    parts = [wording.request(resources)]
    if resources.ram_mib:
        parts.append(f"{wording.size(resources.ram_mib)} of host RAM")
    if resources.time_s:
        parts.append(f"at most {format_duration(resources.time_s)}")
    if resources.gpu_type:
        parts.append(f"of type {resources.gpu_type}")
    if resources.gpu_ids:
        parts.append(f"among {name_gpus(resources.gpu_ids)}")
    if resources.preemptible:
        parts.append("preemptible")
    if resources.host:
        parts.append(f"on {'any host' if resources.host == ANY_HOST else resources.host}")
    return ", ".join(parts)


def _ids(ids: Sequence[int]) -> str | None:
    more = f" and {len(ids) - MAX_LISTED_IDS:,} more" if len(ids) > MAX_LISTED_IDS else ""
    return ", ".join(map(str, ids[:MAX_LISTED_IDS])) + more or None


def job_facts(job: JobView, now: float) -> Facts:
    yield f"Job {job.id}", f"{job.name}, by {job.user}" + (f", in sweep {job.sweep}" if job.sweep else "")
    yield (
        "State",
        ("paused" if job.paused else wording.result(job)) + (f", attempt {job.attempt}" if job.attempt > 1 else ""),
    )
    yield "Host", job.host
    if job.state is State.RUNNING:
        yield "Why" if job.paused else "Warning", wording.warning(job)
    elif job.reason is not Reason.ERROR or (job.exit_code or 0) > 128:
        yield "Why", job.message
    yield "Place", f"{job.place:,} in line" if job.place else None
    yield "Held by", job.holders
    if job.starts_at:
        yield "Starts", f"in about {format_duration(job.starts_at - now)}"
    if job.instead:
        yield "Sooner", f"`gpuq edit {job.id} {job.instead}` would start it now"
    yield "Command", shlex.join(job.argv) if job.argv else None
    yield "Folder", job.folder
    yield "Asked", _asked(job.resources)
    yield "Priority", str(job.priority) if job.priority else None
    yield "Turn", "before everyone's jobs, by an administrator's choice" if job.front else None
    yield "Retries", str(job.retries) if job.retries else None
    yield "After", _ids(job.after)
    yield "After any", _ids(job.after_any)
    yield "If failed", _ids(job.after_failure)
    yield "Begins", _clock(job.begin_at) if job.state.waiting else None
    yield "Signal", job.signal
    yield "Continues", f"up to {count(job.continuations, 'time')} at its time limit" if job.continuations else None
    yield "Submitted", _clock(job.submitted_at)
    yield "Earlier", _earlier(job)
    if job.started_at:
        yield from _run_facts(job, now)
    yield "Log", job.log
    yield "Errors", job.error_log


def _peak(subject: JobView | AttemptView) -> str:
    reserved = wording.size(subject.reserved_mib) if subject.reserved_mib else "a whole GPU"
    return f"{wording.peak_in_words(subject)} of {reserved}"


def _earlier(job: JobView) -> list[str]:
    """Labels each ending with its attempt. Before them, there can be a line on attempts that are no longer listed."""
    attempts = job.attempts[:-1] if job.started_at else job.attempts
    labels = [f"attempt {each.number}, " + (f"peak {_peak(each)}, " if each.gpus else "") for each in attempts]
    labels = [""] * len(job.earlier) + labels
    return [label + ending for label, ending in zip(labels[len(labels) - len(job.earlier) :], job.earlier, strict=True)]


def _run_facts(job: JobView, now: float) -> Facts:
    yield (
        "Started",
        f"{_clock(job.started_at)}, {'ran' if job.ended_at else 'running'} for {wording.run_time(job, now)}"
        + (f", and paused for {format_duration(job.paused_s)}" if job.paused_s else ""),
    )
    if job.gpus:
        yield "Placed", f"{name_gpus(job.gpus)}: {job.placement}"
        if job.state is State.RUNNING:
            yield "Now", f"{wording.size(job.mem_mib)}, {wording.percent(job.util)} busy"
        which = f", in attempt {job.attempt}" if job.attempt > 1 else ""
        yield "Peak", _peak(job) + which + "; partial, as part of the run was not watched" * job.peak_partial
        if job.framework:
            yield "Tensors", f"{wording.size(job.framework_peak_mib)} at most, by {job.framework}'s count"
        busy = "" if job.mean_util is None else f", {wording.percent(job.mean_util)} busy on average"
        yield "GPU use", f"{job.gpu_hours:.2f} GPU-hours{busy}"
    ram = f"{wording.size(job.peak_ram_mib)} of RAM at most, " if job.peak_ram_mib else ""
    yield "Host use", f"{ram}{format_duration(job.cpu_s or 0)} of CPU time"
    yield "Note", job.notes
    yield "Advice", job.advice


def sweep_facts(sweep: SweepView) -> Facts:
    yield f"Sweep {sweep.id}", f"{sweep.name}, by {sweep.user}"
    yield "State", sweep.state
    yield "Progress", wording.progress(sweep)
    yield "Why", sweep.message
    yield "Place", f"{sweep.place:,} in line, for its next job" if sweep.place else None
    yield "Jobs", f"{sweep.id + 1} to {sweep.id + sweep.size}"
    yield "Asked", _asked(sweep.resources) + (f"; {sweep.max_running} at once" if sweep.max_running else "")
    yield "Submitted", _clock(sweep.submitted_at)
    yield "Ended", _clock(sweep.ended_at)
    if sweep.counts.get(State.FAILED):
        yield "Again", f"`gpuq rerun {sweep.id} --failed`"


def member_lines(members: Sequence[Member]) -> list[str]:
    """Lays out a sweep's jobs without rich, which takes longer to import than the rest of `show` takes to run."""
    rows = [("Job", "State", "Peak", "Time", "Values" if any(member.values for member in members) else "")]
    for member in members:
        peak = "-" if member.peak_mem_mib is None else wording.peak(member)
        took = "-" if member.run_s is None else format_duration(member.run_s)
        rows.append((str(member.id), wording.result(member), peak, took, printable(member.values)))
    layout = "{{:>{}}}  {{:<{}}}  {{:>{}}}  {{:>{}}}  {{}}".format(
        *(max(map(len, each)) for each in zip(*rows, strict=True))
    )
    return [layout.format(*row).rstrip() for row in rows]
