"""The Textual application behind `gpuq top`: its widgets, its keys and what they do."""

import grp
import os
import time
from collections.abc import Sequence
from typing import ClassVar

from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.strip import Strip
from textual.widgets import DataTable, Static

from gpuq.config import read_settings
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.host.accounts import user_name
from gpuq.models.base import Record
from gpuq.models.states import State
from gpuq.models.views import SweepView
from gpuq.protocol import MAX_LISTED, Amendment, Cancel, Hold, Release, Rerun
from gpuq.ui.terminal.status_screen import Entry
from gpuq.ui.terminal.tables import fit, text, wrap
from gpuq.ui.top.detail import draw_detail
from gpuq.ui.top.overview import draw_header, draw_jobs, draw_keys, draw_machine, entries
from gpuq.ui.top.poller import Poller, Update

REMARK_S = 6


class Lines(Static):
    """Shows lines of text that already fit the screen."""

    ALLOW_SELECT = False
    lines: Sequence[Text] = ()

    def show(self, lines: Sequence[Text]) -> None:
        lines = [Text.assemble(line) for line in lines]  # turns base styles, which == ignores, into spans
        if lines != self.lines:
            # Textual would lay out a Text again, which costs several times as much as drawing segments.
            segments = [part for line in lines for part in (*line.render(self.app.console), Segment.line())]
            self.styles.height, self.lines = len(lines), lines
            self.update(Segments(segments), layout=False)


class JobList(DataTable[str]):
    """The jobs and sweeps. The table moves the cursor and scrolls. It draws no cells, which took half of top's time."""

    BINDINGS: ClassVar[list[BindingType]] = [
        ("j", "cursor_down"),
        ("k", "cursor_up"),
        ("home", "scroll_top"),
        ("end", "scroll_bottom"),
        ("enter,right", "app.open"),
    ]
    entries: Sequence[Entry] = ()
    lines: Sequence[Text] = ()  # the heading, then one for each entry

    @property
    def selected(self) -> Entry | None:
        return self.entries[self.cursor_row] if self.entries else None

    def render_line(self, y: int) -> Strip:
        row = y - 1 + self.scroll_offset.y if y else -1
        if row + 1 >= len(self.lines):
            return Strip.blank(self.size.width)
        line, style = self.lines[row + 1], Style(meta={"row": row, "column": 0})  # which tells a click its row
        if row == self.cursor_row:
            return Strip([Segment(line.plain, style + Style(reverse=True))])
        return Strip(Segment.apply_style(line.render(self.app.console), style))

    def on_resize(self) -> None:
        self.move_cursor(row=self.cursor_row)  # scrolls it back into view

    def show(self, entries: Sequence[Entry], now: float, width: int) -> None:
        """Keeps the cursor on the same job if that is still listed."""
        selected = self.selected and self.selected.id
        row = next((place for place, entry in enumerate(entries) if entry.id == selected), self.cursor_row)
        lines = [fit(line, width) for line in draw_jobs(entries, now, width)]
        if [column.width for column in self.ordered_columns] != [width]:
            self.clear(columns=True).add_column("", width=width)
        for place in range(self.row_count, len(entries)):
            self.add_row("", key=str(place))
        while self.row_count > len(entries):
            self.remove_row(str(self.row_count - 1))
        if lines != self.lines:
            self.lines = lines
            self.refresh()
        self.entries = entries
        if row != self.cursor_row:
            self.move_cursor(row=row)


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    # The terminal's own colours suit its background, whether that is light or dark.
    CSS = """
    Screen { overflow: hidden; }
    #footer { dock: bottom; }
    JobList {
        height: 1fr;
        scrollbar-size: 0 0;
        background: ansi_default !important;
        background-tint: transparent !important;
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c", "quit", priority=True),
        ("q", "quit"),
        ("escape,enter,left,backspace", "close"),
        ("g", "next_gpu"),
        ("u", "next_user"),
        ("h", "hold"),
        ("c", "cancel"),
        ("r", "rerun"),
    ]

    def __init__(self, poller: Poller) -> None:
        super().__init__(ansi_color=True)
        self.animation_level = "none"
        self.body, self.footer = Lines(), Lines(id="footer")
        self.jobs = JobList(cursor_type="row", cell_padding=0)
        self._poller = poller
        self._update: Update | None = None
        self._users: set[str] = set()  # everyone seen so far, since a filter hides the others
        self._opened: int | None = None  # the id of the job or sweep that fills the screen
        self._first_gpu = 0  # of the opened job's GPUs, the first whose curves are drawn
        self._question: tuple[str, Record] | None = None  # and the request that `y` would send
        self._remark, self._remark_until = "", 0.0

    def compose(self) -> ComposeResult:
        yield from (self.body, self.jobs, self.footer)

    def on_mount(self) -> None:
        self._poller.on_update = lambda update: self.call_later(self._take, update)  # safe from any thread
        self.watch(self.jobs, "scroll_y", self._ask_for_more_jobs, init=False)
        if update := self._poller.latest:
            self._take(update)

    def _take(self, update: Update) -> None:
        self._update = update
        if update.remark:
            self._say(update.remark)
        else:
            self._redraw()

    def on_resize(self) -> None:
        self.call_later(self._redraw)  # by then, self.size is the new size

    def _redraw(self) -> None:
        width, height = self.size
        if self._question:
            footer = wrap(text(f"{self._question[0]} Press y for yes.", "bold yellow"), width)
        else:
            remark = wrap(text(self._remark, "yellow"), width) if time.monotonic() < self._remark_until else []
            footer = [*remark, draw_keys(bool(self._opened), width)]
        if not (update := self._update):
            self.jobs.display = False
            self.body.show([text("Reading the GPUs…", "dim")])
            return
        view, room = update.live_view, max(1, height - 1 - len(footer))
        listed = entries(view.status)
        self._users |= {entry.user for entry in listed}
        if detail := update.detail if self._opened and self._subject else None:
            body = draw_detail(detail, update.log, self._first_gpu, width, room)
        else:
            body = draw_machine(view, width, room)
            self.jobs.show(listed, view.status.now, width)
        self.jobs.display = bool(listed) and not detail
        self.screen.set_focus(None if self._opened or not listed else self.jobs, scroll_visible=False)
        body = [draw_header(view, self._poller.look.user, width), *body[:room]]
        self.body.show([fit(line, width) if line.cell_len > width else line for line in body])
        self.footer.show(footer)

    def _ask_for_more_jobs(self) -> None:
        """The daemon has to explain each job that it lists, so top asks only for those within two pages."""
        look = self._poller.look
        reach = min(MAX_LISTED, int(self.jobs.scroll_y) + 3 * self.jobs.size.height)
        if reach > look.waiting:
            self._poller.look = look.but(waiting=reach, ended=reach)
            self._poller.ask()

    @property
    def _subject(self) -> Entry | None:
        """The job or sweep that a key acts on."""
        if not self._opened:
            return self.jobs.selected
        detail = self._update.detail if self._update else None
        return detail.shown.subject if detail and detail.shown.subject.id == self._opened else None

    def _say(self, remark: str) -> None:
        self._remark, self._remark_until = remark, time.monotonic() + REMARK_S
        self._redraw()

    def _confirm(self, verb: str, subject: Entry, request: Record, allowed: bool, who_else: str = "") -> None:
        what = f"{subject.user}'s {'sweep' if isinstance(subject, SweepView) else 'job'} {subject.id}"
        if allowed:
            self._question = f"{verb.capitalize()} {what} ({subject.name})?", request
            self._redraw()
        else:
            self._say(f"You cannot {verb} {what}: only they{who_else} can.")

    def on_key(self, event: events.Key) -> None:
        """While a question is open, any key answers it and does nothing else."""
        if self._question:
            event.prevent_default()
            if event.key in ("y", "Y"):
                self._poller.ask(self._question[1])
            self._question = None
            self._redraw()

    def on_data_table_row_selected(self) -> None:
        """The user has clicked on the selected row."""
        if not self._question:
            self.action_open()

    def action_open(self) -> None:
        if subject := self._subject:
            self._follow(subject.id)

    def action_close(self) -> None:
        self._follow(None)

    def _follow(self, any_id: int | None) -> None:
        self._opened, self._first_gpu = any_id, 0
        self._poller.follow(any_id)
        self._redraw()

    def action_next_gpu(self) -> None:
        self._first_gpu += 1
        self._redraw()

    def action_next_user(self) -> None:
        if not self._opened:
            look = self._poller.look
            later = (user for user in self._users if look.user is None or user > look.user)
            self._poller.look = look.but(user=min(later, default=None))
            self._poller.ask()

    def action_hold(self) -> None:
        if subject := self._subject:
            held = subject.counts.get(State.HELD) if isinstance(subject, SweepView) else subject.state is State.HELD
            self._poller.ask((Release if held else Hold)(ids=(subject.id,)))

    def action_cancel(self) -> None:
        if subject := self._subject:
            allowed = subject.user == user_name(os.getuid()) or _may_be_admin(self._poller.home)
            self._confirm("cancel", subject, Cancel(ids=(subject.id,)), allowed, " or an administrator")

    def action_rerun(self) -> None:
        if subject := self._subject:
            request = Rerun(id=subject.id, amendment=Amendment(), environment=dict(os.environ))
            self._confirm("rerun", subject, request, subject.user == user_name(os.getuid()))


def _may_be_admin(home: Home) -> bool:
    """Saves asking to confirm what the daemon would refuse. In doubt it returns True, and the daemon decides."""
    if not os.geteuid() or not home.is_lab:
        return True
    try:
        group = read_settings(home.config).host.admin_group
        return bool(group and grp.getgrnam(group).gr_gid in (os.getegid(), *os.getgroups()))
    except Refused, KeyError, ValueError:
        return True
