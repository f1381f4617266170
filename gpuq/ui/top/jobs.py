"""The list of jobs and sweeps."""

from collections.abc import Sequence

from rich.text import Text

from gpuq.models.states import State
from gpuq.models.views import JobLine, Status, SweepView
from gpuq.ui import wording
from gpuq.ui.terminal.tables import STATE_STYLES, Cell, table, text
from gpuq.ui.top.cards import fit, job_colour
from gpuq.units import format_duration

Entry = JobLine | SweepView
PLACE_WIDTH = 8
_HEADINGS = (">ID", "User", "Name", ">Time", "State")


def entries(status: Status) -> list[Entry]:
    """What runs, what waits, and then what has ended, the latest first."""
    subjects: list[Entry] = [*status.jobs, *status.sweeps]
    running = [job for job in status.jobs if job.state is State.RUNNING]
    sweeps = [sweep for sweep in status.sweeps if not sweep.ended_at]
    waiting = [job for job in status.jobs if job.state.waiting]
    ended = sorted((entry for entry in subjects if entry.ended_at), key=lambda entry: -(entry.ended_at or 0))
    return [*running, *sweeps, *waiting, *ended]


def draw_jobs(listed: Sequence[Entry], selected: int | None, now: float, width: int) -> list[Text]:
    """A heading, and a line for each entry."""
    name_width = max(8, min(40, width - 64))
    on_hosts = (entry for entry in listed if isinstance(entry, JobLine) and entry.host and entry.state is State.RUNNING)
    place_width = max([PLACE_WIDTH, *(len(_place(job)) for job in on_hosts)])
    rows = [
        [
            _id(entry),
            text(entry.user, longest=10),
            text(entry.name, longest=name_width),
            _time(entry, now),
            _state(entry, place_width),
        ]
        for entry in listed
    ]
    lines = table(_HEADINGS, rows)
    for place, entry in enumerate(listed, 1):
        if entry.id == selected:
            lines[place] = fit(Text(lines[place].plain), width)
            lines[place].stylize("reverse")
    return lines


def _id(entry: Entry) -> Text:
    on_a_card = isinstance(entry, JobLine) and entry.state is State.RUNNING
    return text(f"{entry.id:>3}", f"bold {job_colour(entry.id)}" if on_a_card else "")


def _time(entry: Entry, now: float) -> str:
    if isinstance(entry, JobLine) and not entry.state.waiting:
        return wording.run_time(entry, now)
    return format_duration((entry.ended_at or now) - entry.submitted_at)


def _place(job: JobLine) -> str:
    if job.host:
        return f"on {wording.place(job)}"
    return f"GPU {wording.place(job)}" if job.gpus else "running"


def _state(entry: Entry, place_width: int) -> Cell:
    style = STATE_STYLES[entry.state]
    if isinstance(entry, SweepView):
        return Text.assemble(("sweep    ", style), text(wording.sweep_note(entry)))
    if entry.state.waiting:
        return Text.assemble((f"{entry.state:<9}", style), text(wording.why(entry)))
    if entry.state.ended:
        peak = f"  peak {wording.against_reservation(entry.peak_mem_mib, entry)}" if entry.gpus else ""
        return Text.assemble((wording.result_and_host(entry), style), (peak, "dim"))
    place = text(f"{_place(entry):<{place_width}} ", style)
    if not entry.gpus:
        return Text.assemble(place, text(wording.warning(entry) or "no GPU"))
    memory = f"{wording.against_reservation(entry.mem_mib, entry):<14} "
    warning = wording.warning(entry)
    return Text.assemble(place, memory, text(warning, "bold yellow") if warning else f"{wording.busy(entry):>4} busy")
