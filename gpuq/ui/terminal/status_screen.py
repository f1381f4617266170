"""Draws `gpuq status`."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from rich.text import Text

from gpuq.models.states import State
from gpuq.models.views import Alike, GpuView, HostView, JobLine, Status, SweepView, in_order
from gpuq.ui import wording
from gpuq.ui.memory_map import Kind, memory_map
from gpuq.ui.terminal.tables import GAP, STATE_STYLES, Cell, Line, Row, Screen, column_lines, cut, table, text, wrap
from gpuq.units import format_duration

BAR_WIDTH, NARROWEST_BAR = 22, 12
# The parts of a memory bar: meaning, style, glyph and ASCII glyph. The glyphs differ for output with no colour.
_PARTS = (
    ("in use", "green", "█", "#"),
    ("reserved", "cyan", "▒", "="),
    ("outside the queue", "magenta", "▞", "x"),
    ("free", "dim", "·", "."),
)
MAX_RUNNING, MAX_SWEEPS, MAX_ENDED, MAX_OUTSIDERS, MAX_BOOKINGS = 20, 8, 5, 3, 3
# With more jobs running than this, sweeps' jobs are left out so that the others stay on the screen.
MAX_WITH_MEMBERS = 6

Entry = JobLine | SweepView


def by_state(status: Status) -> tuple[list[JobLine], list[JobLine], list[SweepView], list[Entry]]:
    """Returns the running jobs, the waiting jobs, the open sweeps, and all that has ended, the earliest first."""
    running = [job for job in status.jobs if job.state is State.RUNNING]
    waiting = [job for job in status.jobs if job.state.waiting]
    entries: list[Entry] = [*status.jobs, *status.sweeps]
    ended = sorted((entry for entry in entries if entry.ended_at), key=lambda entry: entry.ended_at or 0)
    return running, waiting, [sweep for sweep in status.sweeps if not sweep.ended_at], ended


def status_lines(
    status: Status, everything: bool, screen: Screen, connected: bool = True, more: Sequence[Alike] = ()
) -> list[Line]:
    """`more` holds further waiting jobs, beyond those in `status`."""
    sections = list(_sections(status, more, everything, screen.width, screen.ascii_only))
    if connected and not status.jobs and not status.sweeps:
        sections.append([text(wording.NO_JOBS, "dim")])
    return [line for section in sections for line in (Text(), *section)][1:]


def _sections(
    status: Status, more: Sequence[Alike], everything: bool, width: int, ascii_only: bool
) -> Iterator[Sequence[Line]]:
    if status.gpus or status.hosts:
        yield _gpus(status, width, ascii_only)
    if status.notices:
        yield [line for notice in status.notices for line in wrap(text(notice, "bold yellow"), width)]
    if bookings := wording.bookings(status, len(status.bookings) if everything else MAX_BOOKINGS):
        yield [line for booking in bookings for line in wrap(text(booking), width)]
    running, _, sweeps, ended = by_state(status)
    name_width = max(12, width - 64 - _host_width(status))

    def start(job: Entry) -> list[Cell]:
        return [job.id, cut(job.user, 10), cut(job.name, name_width)]

    if running:
        shown = running if everything else _first_running(running)
        rows = [[*start(job), *_running(job, status.now)] for job in shown]
        headings = [">Running", "User", "Name", "Host:GPU" if status.hosts else "GPU", ">Memory", ">Busy", ">Time", ""]
        yield [*table(headings, rows, width), *_more(len(running) - len(shown), "running")]
    if listed := in_order(more, status, _waiting):
        headings = [">Waiting", ">Place", "User", "Name", ">Asks", ">For", "Why"]
        lines = column_lines(headings, _waiting_columns(listed, status.now, name_width), width)
        yield [*lines, *_more(0 if everything else status.waiting_singly - len(listed), "waiting")]
    if sweeps:
        rows = [
            [
                *start(sweep),
                wording.request(sweep.resources),
                text(wording.sweep_note(sweep), STATE_STYLES[sweep.state]),
            ]
            for sweep in (sweeps if everything else sweeps[:MAX_SWEEPS])
        ]
        headings = [">  Sweep", "User", "Name", ">Asks", "Progress"]
        yield [*table(headings, rows, width), *_more(len(sweeps) - len(rows), "sweeps")]
    if ended:
        rows = [[*start(each), *_ended(each, status.now)] for each in (ended if everything else ended[-MAX_ENDED:])]
        yield table([">  Ended", "User", "Name", ">Peak", ">Time", "Result"], rows, width)


def _first_running(running: Sequence[JobLine]) -> Sequence[JobLine]:
    if len(running) <= MAX_WITH_MEMBERS:
        return running
    return [job for job in running if not job.sweep or wording.warning(job)][:MAX_RUNNING] or running[:MAX_WITH_MEMBERS]


def _ended(subject: Entry, now: float) -> list[Cell]:
    style = STATE_STYLES[subject.state]
    if isinstance(subject, SweepView):
        return ["-", "-", text(f"sweep: {wording.progress(subject)}", style)]
    peak = wording.memory(subject)
    return [peak, wording.run_time(subject, now), text(wording.result_and_host(subject), style)]


def _running(job: JobLine, now: float) -> list[Cell]:
    return [
        wording.place(job),
        wording.memory(job),
        wording.busy(job),
        wording.run_time(job, now),
        text(warning, "bold yellow") if (warning := wording.warning(job)) else text(wording.preemptible(job), "dim"),
    ]


def _waiting(job: JobLine) -> tuple[str, str, str]:
    return (
        cut(job.user, 10),
        wording.request(job.resources),
        "; ".join(filter(None, [wording.why(job), wording.preemptible(job)])),
    )


def _waiting_columns(listed: Sequence[tuple[Any, ...]], now: float, name_width: int) -> list[Sequence[Cell]]:
    """A column at a time, which takes half as long as a row at a time for 100,000 jobs."""
    places, ids, names, times, shared = (list(map(itemgetter(field), listed)) for field in range(5))
    users, asks, whys = (list(map(itemgetter(field), shared)) for field in range(3))
    if max(map(len, names), default=0) > name_width or not (
        (joined := "".join(names)).isascii() and joined.isprintable()
    ):
        names = [cut(name, name_width) for name in names]
    # From an hour on, seconds are not shown.
    seconds = (age if (age := round(now - at)) < 3600 else age - age % 60 for at in times)
    ages = list(map(functools.cache(format_duration), seconds))
    return [ids, [place or "-" for place in places], users, names, asks, ages, whys]


def _more(number: int, what: str) -> list[Text]:
    return [text(f"and {number:,} more {what}: gpuq status --all", "dim")] if number > 0 else []


def _host_width(status: Status) -> int:
    """The width of the Host column, which is 0 with a single host."""
    return max((max(len(wording.host(host.name)), len("Host")) + GAP for host in status.hosts), default=0)


def _gpus(status: Status, width: int, ascii_only: bool) -> list[Text]:
    glyphs = [(meaning, style, plain if ascii_only else glyph) for meaning, style, glyph, plain in _PARTS]
    models = {wording.model(gpu) for gpu in status.gpus}
    host_width = _host_width(status)
    bar_width = max(NARROWEST_BAR, BAR_WIDTH - max(0, host_width - max(0, width - 80)))

    def rows_of(gpus: Sequence[GpuView]) -> list[Row]:
        mixed = len({gpu.name for gpu in gpus}) > 1
        # If the lab has several models but this host has only one, name it on the host's first card alone.
        named = [mixed or (len(models) > 1 and not place) for place in range(len(gpus))]
        return [
            [gpu.index, _bar(gpu, glyphs, bar_width), *_figures(gpu), list(_occupants(gpu, with_name))]
            for gpu, with_name in zip(gpus, named, strict=True)
        ]

    title = next(iter(models))[:bar_width] if len(models) == 1 else "Memory"
    headings = [">GPU", title, ">Used", ">Free", ">Busy", "Held by"]
    if status.hosts:
        rows = [
            row
            for host in status.hosts
            for row in _host_rows(host, rows_of(_with_silence_on_first(host, status.gpus_of(host))))
        ]
        lines = table(["Host", *headings], rows, width)
    else:
        lines = table(headings, rows_of(status.gpus), width)
    legend = Text("  ").join(Text.assemble((glyph, style), (f" {meaning}", "dim")) for meaning, style, glyph in glyphs)
    return [*lines, Text(" " * (5 + host_width)) + legend]


def _with_silence_on_first(host: HostView, gpus: Sequence[GpuView]) -> Sequence[GpuView]:
    if not host.silence:
        return gpus
    return [gpu.but(unavailable=None if place else host.silence) for place, gpu in enumerate(gpus)]


def _host_rows(host: HostView, rows: Sequence[Row]) -> list[Row]:
    name = text(wording.host(host.name), "bold red" if host.silence else "bold" if host.here else "")
    rows = rows or [["-", "", "", "", "", text(wording.host_note(host), "bold red" if host.silence else "dim")]]
    return [[name, *rows[0]], *(["", *row] for row in rows[1:])]


def _figures(gpu: GpuView) -> list[str]:
    return [wording.size(gpu.taken_mib), wording.free(gpu), wording.percent(gpu.util)]


def _bar(gpu: GpuView, glyphs: Sequence[tuple[str, str, str]], cells: int) -> Text:
    if gpu.taken_mib is None:
        return text(wording.UNKNOWN.ljust(cells), "dim")
    sizes = Counter[Kind]()
    for part in memory_map(gpu):
        sizes[part.kind] += part.mib
    unused_mib = sizes[Kind.RESERVED]
    used, outside = (
        max(round(cells * mib / (gpu.capacity_mib or 1)), mib > 0) for mib in (sizes[Kind.USED], sizes[Kind.OUTSIDE])
    )
    used = min(used, cells - bool(outside))
    outside = min(outside, cells - used)
    reserved = min(round(cells * unused_mib / (gpu.capacity_mib or 1)), cells - used - outside)
    widths = used, reserved, outside, cells - used - reserved - outside
    return Text.assemble(*((glyph * width, style) for (_, style, glyph), width in zip(glyphs, widths, strict=True)))


def _occupants(gpu: GpuView, with_name: bool) -> Iterator[Text]:
    if with_name:
        yield text(wording.model(gpu), "dim")
    if gpu.unavailable:
        yield text(gpu.unavailable, "bold red")
    if gpu.jobs:
        yield text(f"job{'s' * (len(gpu.jobs) > 1)} {', '.join(map(str, gpu.jobs))}")
    if kept := wording.kept(gpu):
        yield text(kept, "yellow")
    outsiders = wording.outsiders(gpu)
    yield from (text(outsider, "magenta") for outsider in outsiders[:MAX_OUTSIDERS])
    if len(outsiders) > MAX_OUTSIDERS:
        yield text(f"and {len(outsiders) - MAX_OUTSIDERS} more outside the queue", "magenta")
