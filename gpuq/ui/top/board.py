"""What is on `top`'s screen, as lines of text. It knows nothing of terminals."""

import os
import time
from dataclasses import dataclass, field

from rich.text import Text

from gpuq.text import count
from gpuq.ui import wording
from gpuq.ui.terminal.tables import text, wrap
from gpuq.ui.top.cards import draw_cards, ends, fit
from gpuq.ui.top.detail import draw_detail
from gpuq.ui.top.jobs import Entry, draw_jobs, entries
from gpuq.ui.top.poller import Update

REMARK_S = 6
_ACTIONS = (("c", "cancel"), ("h", "hold/release"), ("r", "rerun"))
_LIST_KEYS = (("↑↓", "select"), ("enter", "open"), *_ACTIONS, ("u", "user"), ("q", "quit"))
_DETAIL_KEYS = (("esc", "back"), *_ACTIONS, ("q", "quit"))


@dataclass(kw_only=True)
class Board:
    user: str | None
    update: Update | None = None
    listed: list[Entry] = field(default_factory=list)
    people: set[str] = field(default_factory=set)  # all seen so far, since a filter hides the others
    selected: int | None = None  # an id, so that the choice stays put while the list moves
    opened: int | None = None
    card: int = 0
    question: str | None = None
    remark: tuple[float, str] | None = None
    first_shown: int = 0
    list_top: int = 0  # the line of the screen that has the first entry shown
    page: int = 1

    def take(self, update: Update) -> None:
        place = self.place
        self.update, self.listed = update, entries(update.live_view.status)
        self.people |= {entry.user for entry in self.listed}
        if all(entry.id != self.selected for entry in self.listed):
            self.select(place)
        if update.remark:
            self.say(update.remark)

    def say(self, remark: str) -> None:
        self.remark = time.monotonic(), remark

    @property
    def place(self) -> int:
        return next((place for place, entry in enumerate(self.listed) if entry.id == self.selected), 0)

    @property
    def subject(self) -> Entry | None:
        """What a key acts on."""
        if self.opened:
            detail = self.update.detail if self.update else None
            return detail.shown.subject if detail and detail.shown.subject.id == self.opened else None
        return self.listed[self.place] if self.listed else None

    def select(self, place: int) -> None:
        if self.listed:
            self.selected = self.listed[max(0, min(place, len(self.listed) - 1))].id

    def next_user(self) -> None:
        self.user = next((name for name in sorted(self.people) if self.user is None or name > self.user), None)

    def lines(self, width: int, height: int) -> list[Text]:
        if not (update := self.update):
            return [text("Reading the GPUs…", "dim")]
        footer = self._footer(width)
        room = max(1, height - 1 - len(footer))
        if update.detail and self.opened and self.subject:
            body = draw_detail(update.detail, update.log, self.card, width, room)
        else:
            body = self._overview(update, width, room)
        body = [fit(line, width) if line.cell_len > width else line for line in body[:room]]
        return [self._header(update, width), *body, *[Text()] * (room - len(body)), *footer]

    def _header(self, update: Update, width: int) -> Text:
        live_view = update.live_view
        queue = wording.queue_size(live_view.status) if live_view.connected else "no daemon"
        queue = f"{self.user}: {queue}" if self.user and live_view.connected else queue
        here = live_view.status.here
        machine = f"  {count(len(live_view.status.hosts), 'host')}" if here else f"  {os.uname().nodename}"
        left = Text.assemble((" gpuq ", "bold reverse"), " ", text(queue, "bold"), (machine, "dim"))
        cpu = f"{wording.host(here.name)}: CPU " if here else "CPU "
        ram = f"{wording.size(live_view.ram_used_mib)} of {wording.size(live_view.ram_total_mib)}"
        right = Text.assemble((cpu, "dim"), wording.percent(live_view.cpu_percent), ("  RAM ", "dim"), ram)
        return ends(left, right, width)

    def _overview(self, update: Update, width: int, height: int) -> list[Text]:
        live_view, status = update.live_view, update.live_view.status
        notices = [line for notice in status.notices for line in wrap(text(notice, "bold yellow"), width)]
        for_cards = max(height // 2, height * 2 // 3 - 8) if live_view.connected else height - len(notices) - 2
        lines = [*[Text()] * (height >= 30), *draw_cards(live_view, width, for_cards), *notices[:4], Text()]
        if not live_view.connected:
            outsiders = [(gpu.index, words) for gpu in status.gpus for words in wording.outsiders(gpu)]
            return [*lines, *(text(f"GPU {index}  {words}", "magenta") for index, words in outsiders)]
        if not self.listed:
            return [*lines, text(wording.NO_JOBS, "dim")]
        self.list_top, self.page = len(lines) + 2, max(1, height - len(lines) - 1)
        place = self.place
        self.first_shown = max(0, place - self.page + 1, min(self.first_shown, place, len(self.listed) - self.page))
        shown = self.listed[self.first_shown : self.first_shown + self.page]
        return [*lines, *draw_jobs(shown, self.selected, status.now, width)]

    def _footer(self, width: int) -> list[Text]:
        if self.question:
            return wrap(text(f"{self.question} Press y for yes.", "bold yellow"), width)
        keys = _DETAIL_KEYS if self.opened else _LIST_KEYS
        hints = [Text.assemble((key, "bold"), (f" {meaning}", "dim")) for key, meaning in keys]
        while (line := Text("  ").join(hints)).cell_len > width and len(hints) > 1:
            del hints[-2]  # the last says how to quit
        if self.remark and time.monotonic() - self.remark[0] < REMARK_S:
            return [*wrap(text(self.remark[1], "yellow"), width), line]
        return [line]
