"""The text of `top`'s main screen: the header, the GPUs, the list of jobs and the keys."""

import os
from collections.abc import Sequence

from rich.text import Text

from gpuq.client.feed import LiveView
from gpuq.models.states import State
from gpuq.models.views import JobLine, Status, SweepView
from gpuq.text import count
from gpuq.ui import wording
from gpuq.ui.terminal.status_screen import Entry, by_state
from gpuq.ui.terminal.tables import STATE_STYLES, Cell, cut, table, text, wrap
from gpuq.ui.top.cards import draw_cards, job_colour, left_and_right
from gpuq.units import format_duration

PLACE_WIDTH = 8
_HEADINGS = (">ID", "User", "Name", ">Time", "State")
_ACTIONS = (("c", "cancel"), ("h", "hold/release"), ("r", "rerun"))
_LIST_KEYS = (("↑↓", "select"), ("enter", "open"), *_ACTIONS, ("u", "user"), ("q", "quit"))
_DETAIL_KEYS = (("esc", "back"), *_ACTIONS, ("q", "quit"))


def draw_header(live_view: LiveView, user: str | None, width: int) -> Text:
    queue = wording.queue_size(live_view.status) if live_view.connected else "no daemon"
    queue = f"{user}: {queue}" if user and live_view.connected else queue
    here = live_view.status.here
    machine = f"  {count(len(live_view.status.hosts), 'host')}" if here else f"  {os.uname().nodename}"
    left = Text.assemble((" gpuq ", "bold reverse"), " ", text(queue, "bold"), (machine, "dim"))
    cpu = f"{wording.host(here.name)}: CPU " if here else "CPU "
    ram = f"{wording.size(live_view.ram_used_mib)} of {wording.size(live_view.ram_total_mib)}"
    right = Text.assemble((cpu, "dim"), wording.percent(live_view.cpu_percent), ("  RAM ", "dim"), ram)
    return left_and_right(left, right, width)


def draw_machine(live_view: LiveView, width: int, height: int) -> list[Text]:
    """Draws the GPUs and the notices. It leaves part of `height` for the list of jobs, if there is a daemon."""
    status = live_view.status
    notices = [line for notice in status.notices for line in wrap(text(notice, "bold yellow"), width)]
    for_cards = max(height // 2, height * 2 // 3 - 8) if live_view.connected else height - len(notices) - 2
    lines = [*[Text()] * (height >= 30), *draw_cards(live_view, width, for_cards), *notices[:4], Text()]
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
