"""The text of `top`'s main screen: the header, the GPUs, the list of jobs and the keys."""

import math
import os
from collections.abc import Sequence

from rich.text import Text

from gpuq.client.feed import LiveView
from gpuq.models.states import State
from gpuq.models.views import GpuView, HostView, JobLine, Status, SweepView
from gpuq.text import count
from gpuq.ui import wording
from gpuq.ui.memory_map import Kind, Part, memory_map
from gpuq.ui.terminal.charts import graph
from gpuq.ui.terminal.status_screen import Entry, by_state
from gpuq.ui.terminal.tables import STATE_STYLES, Cell, cut, fit, table, text, wrap
from gpuq.units import format_duration

_JOB_COLOURS = ("green", "cyan", "yellow", "blue")
_OUTSIDE, _UTIL, _MEMORY = "magenta", "green", "cyan"
GUTTER, MARGIN = 2, "   "
NARROWEST, NARROWEST_ROOMY, TALLEST_GRAPH = 39, 59, 4
PLACE_WIDTH = 8
_HEADINGS = (">ID", "User", "Name", ">Time", "State")
_ACTIONS = (("c", "cancel"), ("h", "hold/release"), ("r", "rerun"))
_LIST_KEYS = (("↑↓", "select"), ("enter", "open"), *_ACTIONS, ("u", "user"), ("q", "quit"))
_DETAIL_KEYS = (("esc", "back"), *_ACTIONS, ("q", "quit"))

LEGEND = Text.assemble(
    *((" ", "reverse green"), (" in use  ", "dim"), ("▒", "green"), (" reserved  ", "dim")),
    *(("▞", _OUTSIDE), (" outside the queue  ", "dim"), ("· free", "dim")),
)


def _job_colour(job_id: int) -> str:
    return _JOB_COLOURS[job_id % len(_JOB_COLOURS)]


def _left_and_right(left: Text, right: Text, width: int) -> Text:
    return Text.assemble(fit(left, width - right.cell_len - 1), " ", right)


def _draw_cards(live_view: LiveView, width: int, height: int) -> list[Text]:
    status = live_view.status
    gpus, bare = status.gpus, [_host_without_gpus(host) for host in status.hosts if not status.gpus_of(host)]
    bare = [fit(Text("   ").join(bare), width)] if bare else []
    if not gpus:
        return bare
    room = height - 1 - len(bare)
    columns, lines_each = _layout(len(gpus), width, room)
    if status.hosts and math.ceil(len(gpus) / columns) > room:
        return [*_by_host(status, width, height - 1), Text.assemble(MARGIN, LEGEND)]
    label_width = max(2, *(len(wording.card(gpu)) for gpu in gpus))
    blocks = [
        _card(live_view, gpu, _label(gpu, label_width), _column_width(width, columns), lines_each) for gpu in gpus
    ]
    return [*_in_columns(blocks, columns), *bare, Text.assemble(MARGIN, LEGEND)]


def _column_width(width: int, columns: int) -> int:
    return (width - GUTTER * (columns - 1)) // columns


def _in_columns(blocks: Sequence[list[Text]], columns: int) -> list[Text]:
    rows, gutter = math.ceil(len(blocks) / columns), Text(" " * GUTTER)
    return [gutter.join(parts) for row in range(rows) for parts in zip(*blocks[row::rows], strict=True)]


def _host_without_gpus(host: HostView) -> Text:
    style = "bold red" if host.silence else "dim"
    return Text.assemble(text(wording.host(host.name), "bold"), (f" {wording.host_note(host)}", style))


def _by_host(status: Status, width: int, height: int) -> list[Text]:
    """A line for each host, when there are too many cards for a line each."""
    columns = min(math.ceil(len(status.hosts) / max(1, height)), max(1, width // NARROWEST))
    name_width, each = max(len(wording.host(host.name)) for host in status.hosts), _column_width(width, columns)
    lines = []
    for host in status.hosts:
        name = text(f"{wording.host(host.name):>{name_width}} ", "bold red" if host.silence else "bold")
        if (gpus := status.gpus_of(host)) and not host.silence:
            free = _free(max(gpus, key=lambda gpu: wording.open_room_mib(gpu) or 0))
            bar_width = max(1, (each - name.cell_len - free.cell_len) // len(gpus) - 1)
            rest = Text.assemble(Text("│", "dim").join(_bar(gpu, bar_width, False) for gpu in gpus), free)
        else:
            rest = text(wording.host_note(host), "bold red" if host.silence else "dim")
        lines.append([fit(Text.assemble(name, rest), each)])
    return _in_columns(lines, columns)


def _layout(gpus: int, width: int, height: int) -> tuple[int, int]:
    """Returns the number of columns, and the number of lines for each card."""
    most = max(1, min(gpus, (width + GUTTER) // (NARROWEST + GUTTER - 1)))
    roomy = max(1, min(gpus, (width + GUTTER) // (NARROWEST_ROOMY + GUTTER)))
    for least_lines, choices in ((5, roomy), (2, roomy), (1, most)):
        for columns in range(1, choices + 1):
            if (lines := height // math.ceil(gpus / columns)) >= least_lines:
                return columns, 1 if least_lines == 1 else min(lines, TALLEST_GRAPH + 3)
    return most, 1


def _card(live_view: LiveView, gpu: GpuView, label: Text, width: int, height: int) -> list[Text]:
    if height == 1:
        return [_one_line(live_view, gpu, label, width)]
    sensors = text(" ".join(wording.sensors(gpu)), "dim")
    inner = width - len(MARGIN)
    bar = Text.assemble(MARGIN, _bar(gpu, inner - 11), _free(gpu))
    if height < 4:
        title = Text.assemble(label, _left_and_right(text(wording.model(gpu), "bold"), sensors, 22), "  ")
        lines = [Text.assemble(title, *_graphs(live_view, gpu, width - title.cell_len, 1)), bar]
    else:
        title = Text.assemble(label, text(wording.model(gpu), "bold"), "  ", sensors)
        holders = text("; ".join(wording.outsiders(gpu)), _OUTSIDE, longest=max(1, width - title.cell_len - 2))
        graphs = _graphs(live_view, gpu, inner, max(2, height - 3))
        lines = [_left_and_right(title, holders, width), *(Text.assemble(MARGIN, line) for line in graphs), bar]
    return [fit(line, width) for line in (*lines, *[Text()] * (height - len(lines)))]


def _one_line(live_view: LiveView, gpu: GpuView, label: Text, width: int) -> Text:
    sensors = wording.sensors(gpu)
    tail = f" {' '.join(sensors):>9}" if width >= NARROWEST_ROOMY else f" {''.join(sensors[:1]):>4}"
    columns = max(2, width // 6 - (label.cell_len - len(MARGIN)) // 2)
    curve = graph(live_view.util_curve(gpu, 2 * columns), 100, 1)[0]
    head = Text.assemble(label, (curve, _UTIL), f"{wording.percent(gpu.util):>4} ")
    free = _free(gpu) if width >= NARROWEST_ROOMY else text(f"{wording.free(gpu):>6}", "bold")
    bar = _bar(gpu, width - head.cell_len - free.cell_len - len(tail))
    return fit(Text.assemble(head, bar, free, (tail, "dim")), width)


def _label(gpu: GpuView, width: int) -> Text:
    return text(f"{wording.card(gpu):>{width}} ", "bold red" if gpu.unavailable else "bold")


def _free(gpu: GpuView) -> Text:
    if wording.kept(gpu) and gpu.room_mib:
        return text(f"{wording.room(gpu.room_mib):>6} kept", "yellow")
    return text(f"{wording.room(gpu.room_mib):>6} free", "bold" if gpu.room_mib else "dim")


def _graphs(live_view: LiveView, gpu: GpuView, width: int, height: int) -> list[Text]:
    busy, used = f" {wording.percent(gpu.util):>4} busy  ", f"{wording.size(gpu.taken_mib):>6} used"
    columns = max(2, width - len(busy) - len(used))
    utils = graph(live_view.util_curve(gpu, 2 * (columns - columns // 2)), 100, height)
    memories = graph(live_view.memory_curve(gpu, 2 * (columns // 2)), gpu.capacity_mib or 1, height)
    labels = [(" " * len(busy), "")] * (height - 1) + [(busy, used)]
    return [
        Text.assemble((util, _UTIL), after_util, (memory, _MEMORY), after_memory)
        for util, memory, (after_util, after_memory) in zip(utils, memories, labels, strict=True)
    ]


def _bar(gpu: GpuView, width: int, explained: bool = True) -> Text:
    if gpu.unavailable and not explained:
        return Text("x" * width, "bold red")
    if gpu.unavailable:
        why = gpu.unavailable.removeprefix(f"{gpu.host} is ")  # the label has the name
        note = text(f" {why}", "bold red", longest=max(1, width * 2 // 3))
        return Text.assemble(_bar(gpu.but(unavailable=None), width - note.cell_len), note)
    if wording.kept(gpu) and explained:
        note = text(f" {wording.kept(gpu)}", "yellow", longest=max(1, width // 2))
        return Text.assemble(_bar(gpu.but(kept_for=None, booked_by=None), width - note.cell_len), note)
    bar = Text()
    parts = memory_map(gpu)
    for place, part in enumerate(parts, 1):
        # Every part gets at least one cell, as long as there are enough cells.
        end = min(max(round(part.end * width), bar.cell_len + 1), width - min(len(parts) - place, width // 2))
        if end > bar.cell_len:
            bar.append_text(_part(part, end - bar.cell_len))
    return bar.append((" " if gpu.room_mib is None else "·") * (width - bar.cell_len), "dim")


def _part(part: Part, width: int) -> Text:
    if part.job is None:
        label = text(f" {part.owner} ", _OUTSIDE)
        spare = width - label.cell_len
        if spare < 2:
            return Text("▞" * width, _OUTSIDE)
        return Text.assemble(("▞", _OUTSIDE), label, ("▞" * (spare - 1), _OUTSIDE))
    if part.kind is Kind.RESERVED:
        return Text("▒" * width, _job_colour(part.job))
    labels = f" {part.job} {part.owner} {wording.size(part.mib)}", f" {part.job} {part.owner}", str(part.job), ""
    style = f"reverse {_job_colour(part.job)}"
    label = next(label for label in (text(words, style) for words in labels) if label.cell_len <= width)
    return Text.assemble(label, (" " * (width - label.cell_len), style))


def draw_header(live_view: LiveView, user: str | None, width: int) -> Text:
    queue = wording.queue_size(live_view.status) if live_view.connected else "no daemon"
    queue = f"{user}: {queue}" if user and live_view.connected else queue
    here = live_view.status.here
    machine = f"  {count(len(live_view.status.hosts), 'host')}" if here else f"  {os.uname().nodename}"
    left = Text.assemble((" gpuq ", "bold reverse"), " ", text(queue, "bold"), (machine, "dim"))
    cpu = f"{wording.host(here.name)}: CPU " if here else "CPU "
    ram = f"{wording.size(live_view.ram_used_mib)} of {wording.size(live_view.ram_total_mib)}"
    right = Text.assemble((cpu, "dim"), wording.percent(live_view.cpu_percent), ("  RAM ", "dim"), ram)
    return _left_and_right(left, right, width)


def draw_machine(live_view: LiveView, width: int, height: int) -> list[Text]:
    """Draws the GPUs and the notices. It leaves part of `height` for the list of jobs, if there is a daemon."""
    status = live_view.status
    notices = [line for notice in status.notices for line in wrap(text(notice, "bold yellow"), width)]
    notices += map(text, wording.bookings(status, 1))
    for_cards = max(height // 2, height * 2 // 3 - 8) if live_view.connected else height - len(notices) - 2
    lines = [*[Text()] * (height >= 30), *_draw_cards(live_view, width, for_cards), *notices[:4], Text()]
    if not live_view.connected:
        outsiders = [(gpu.index, words) for gpu in status.gpus for words in wording.outsiders(gpu)]
        return [*lines, *(text(f"GPU {index}  {words}", "magenta") for index, words in outsiders)]
    return lines if status.jobs or status.sweeps else [*lines, text(wording.NO_JOBS, "dim")]


def draw_keys(job_is_open: bool, width: int) -> Text:
    keys = _DETAIL_KEYS if job_is_open else _LIST_KEYS
    hints = [Text.assemble((key, "bold"), (f" {meaning}", "dim")) for key, meaning in keys]
    while (line := Text("  ").join(hints)).cell_len > width and len(hints) > 1:
        del hints[-2]  # the last one says how to quit, so it stays
    return line


def entries(status: Status) -> list[Entry]:
    """What runs, what waits, and then what has ended, the latest first."""
    running, waiting, sweeps, ended = by_state(status)
    return [*running, *sweeps, *waiting, *reversed(ended)]


def draw_jobs(listed: Sequence[Entry], now: float, width: int) -> list[Text]:
    """A heading, and a line for each entry."""
    name_width = max(8, min(40, width - 64))
    on_hosts = (entry for entry in listed if isinstance(entry, JobLine) and entry.host and entry.state is State.RUNNING)
    place_width = max([PLACE_WIDTH, *(len(_place(job)) for job in on_hosts)])
    rows = [
        [
            _id(entry),
            cut(entry.user, 10),
            cut(entry.name, name_width),
            _time(entry, now),
            _state(entry, place_width),
        ]
        for entry in listed
    ]
    return table(_HEADINGS, rows)


def _id(entry: Entry) -> Text:
    on_a_card = isinstance(entry, JobLine) and entry.state is State.RUNNING
    return text(f"{entry.id:>3}", f"bold {_job_colour(entry.id)}" if on_a_card else "")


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
        state = f"{entry.state} #{entry.place}" if entry.place else entry.state
        return Text.assemble((f"{state:<8} ", style), text(wording.why(entry)))
    if entry.state.ended:
        peak = f"  peak {wording.memory(entry)}" if entry.gpus else ""
        return Text.assemble((wording.result_and_host(entry), style), (peak, "dim"))
    place = text(f"{_place(entry):<{place_width}} ", "yellow" if entry.paused else style)
    if not entry.gpus:
        return Text.assemble(place, text(wording.warning(entry) or "no GPU"))
    memory = f"{wording.memory(entry):<14} "
    warning = wording.warning(entry)
    note = text(warning, "bold yellow") if warning else f"{wording.busy(entry):>4} busy"
    return Text.assemble(place, memory, note, (f"  {wording.preemptible(entry)}", "dim"))
