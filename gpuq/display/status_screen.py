"""Draws `gpuq status`."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from gpuq.display import wording
from gpuq.display.tables import STATE_STYLES, Cell, Row, Screen, table, text, wrap
from gpuq.records.states import State
from gpuq.records.views import GpuView, JobLine, Status
from gpuq.units import format_duration, format_room

BAR_WIDTH = 22
# Each part differs in shape too, for NO_COLOR and pipes: meaning, style, glyph, and its ASCII stand-in.
_PARTS = (
    ("in use", "green", "█", "#"),
    ("reserved", "cyan", "▒", "="),
    ("outside the queue", "magenta", "▞", "x"),
    ("free", "dim", "·", "."),
)
MAX_RUNNING, MAX_SWEEPS, MAX_OUTSIDERS = 20, 8, 3


def status_lines(status: Status, everything: bool, screen: Screen, connected: bool = True) -> list[Text]:
    sections = list(_sections(status, everything, screen.width, screen.ascii_only))
    if connected and not status.jobs and not status.sweeps:
        sections.append([text(wording.NO_JOBS, "dim")])
    return [line for section in sections for line in (Text(), *section)][1:]


def _sections(status: Status, everything: bool, width: int, ascii_only: bool) -> Iterator[list[Text]]:
    if status.gpus:
        yield _gpus(status.gpus, width, ascii_only)
    if status.notices:
        yield [line for notice in status.notices for line in wrap(text(notice, "bold yellow"), width)]
    jobs = [job for job in status.jobs if everything or not job.sweep or wording.warning(job)]
    running = [job for job in jobs if job.state is State.RUNNING]
    waiting = [job for job in jobs if job.state.waiting]
    ended = [job for job in jobs if job.state.ended]
    sweeps = status.sweeps if everything else status.sweeps[:MAX_SWEEPS]
    name_width = max(12, width - 64)

    def start(job: JobLine) -> list[Cell]:
        return [job.id, text(job.user, longest=10), text(job.name, longest=name_width)]

    if running:
        shown = running if everything else running[:MAX_RUNNING]
        rows = [[*start(job), *_running(job, status.now)] for job in shown]
        headings = [">Running", "User", "Name", "GPU", ">Memory", ">Busy", ">Time", ""]
        yield [*table(headings, rows, width), *_more(len(running) - len(shown), "running")]
    if waiting:
        rows = [
            [
                *start(job),
                wording.request(job.resources),
                format_duration(status.now - job.submitted_at),
                job.message or "",
            ]
            for job in waiting
        ]
        headings = [">Waiting", "User", "Name", ">Asks", ">For", "Why"]
        yield [*table(headings, rows, width), *_more(status.waiting_singly - len(waiting), "waiting")]
    if sweeps:
        rows = [
            [
                sweep.id,
                text(sweep.user, longest=10),
                text(sweep.name, longest=name_width),
                wording.request(sweep.resources),
                text(wording.sweep_note(sweep), STATE_STYLES[sweep.state]),
            ]
            for sweep in sweeps
        ]
        hidden = sum(not sweep.ended_at for sweep in status.sweeps[len(sweeps) :])
        yield [*table([">  Sweep", "User", "Name", ">Asks", "Progress"], rows, width), *_more(hidden, "sweeps")]
    if ended:
        rows = [
            [
                *start(job),
                wording.against_reservation(job.peak_mem_mib, job),
                wording.run_time(job, status.now),
                text(wording.result(job), STATE_STYLES[job.state]),
            ]
            for job in ended
        ]
        yield table([">  Ended", "User", "Name", ">Peak", ">Time", "Result"], rows, width)


def _running(job: JobLine, now: float) -> list[Cell]:
    return [
        wording.gpu_list(job),
        wording.against_reservation(job.mem_mib, job),
        wording.busy(job),
        wording.run_time(job, now),
        text(wording.warning(job) or "", "bold yellow"),
    ]


def _more(number: int, what: str) -> list[Text]:
    return [text(f"and {number:,} more {what}: gpuq status --all", "dim")] if number > 0 else []


def _gpus(gpus: Sequence[GpuView], width: int, ascii_only: bool) -> list[Text]:
    glyphs = [(meaning, style, plain if ascii_only else glyph) for meaning, style, glyph, plain in _PARTS]
    mixed = len({gpu.name for gpu in gpus}) > 1
    rows: list[Row] = [
        [
            gpu.index,
            _bar(gpu, glyphs),
            wording.size(gpu.taken_mib),
            format_room(gpu.room_mib),
            wording.percent(gpu.util),
            list(_occupants(gpu, mixed)),
        ]
        for gpu in gpus
    ]
    legend = Text("  ").join(Text.assemble((glyph, style), (f" {meaning}", "dim")) for meaning, style, glyph in glyphs)
    title = "Memory" if mixed else wording.model(gpus[0])[:BAR_WIDTH]
    return [*table([">GPU", title, ">Used", ">Free", ">Busy", "Held by"], rows, width), Text("     ") + legend]


def _bar(gpu: GpuView, glyphs: Sequence[tuple[str, str, str]]) -> Text:
    unused_mib = max(0, gpu.reserved_mib - gpu.used_mib)
    used, outside = (
        max(round(BAR_WIDTH * mib / (gpu.capacity_mib or 1)), mib > 0) for mib in (gpu.used_mib, gpu.outside_mib)
    )
    used = min(used, BAR_WIDTH - bool(outside))
    outside = min(outside, BAR_WIDTH - used)
    reserved = min(round(BAR_WIDTH * unused_mib / (gpu.capacity_mib or 1)), BAR_WIDTH - used - outside)
    widths = used, reserved, outside, BAR_WIDTH - used - reserved - outside
    return Text.assemble(*((glyph * width, style) for (_, style, glyph), width in zip(glyphs, widths, strict=True)))


def _occupants(gpu: GpuView, with_name: bool) -> Iterator[Text]:
    if with_name:
        yield text(wording.model(gpu), "dim")
    if gpu.unavailable:
        yield text(gpu.unavailable, "bold red")
    if gpu.jobs:
        yield text(f"job{'s' * (len(gpu.jobs) > 1)} {', '.join(map(str, gpu.jobs))}")
    outsiders = wording.outsiders(gpu)
    yield from (text(outsider, "magenta") for outsider in outsiders[:MAX_OUTSIDERS])
    if len(outsiders) > MAX_OUTSIDERS:
        yield text(f"and {len(outsiders) - MAX_OUTSIDERS} more outside the queue", "magenta")
