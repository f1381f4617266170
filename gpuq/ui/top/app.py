"""`top`'s keys and terminal. One widget repaints only the lines that changed, which keeps it cheap to leave open."""

import os
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from gpuq.models.base import Record
from gpuq.models.states import State
from gpuq.models.views import SweepView
from gpuq.protocol import MAX_LISTED, Amendment, Cancel, Hold, Release, Rerun
from gpuq.ui.top import rights
from gpuq.ui.top.board import Board
from gpuq.ui.top.poller import Poller, Update


class Updated(Message):
    def __init__(self, update: Update) -> None:
        super().__init__()
        self.update = update


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._board = board
        self.lines: list[Text] = []

    def redraw(self) -> None:
        width, height = self.size
        if not (width and height):  # not laid out yet
            return
        earlier, self.lines = self.lines, self._board.lines(width, height)
        for y in range(max(len(earlier), len(self.lines))):
            if _looks(earlier[y : y + 1]) != _looks(self.lines[y : y + 1]):
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        line = Text.assemble(*self.lines[y : y + 1])
        segments = [Segment(segment.text, segment.style or Style()) for segment in line.render(self.app.console)]
        return Strip(segments).adjust_cell_length(self.size.width, Style())


def _looks(lines: list[Text]) -> list[tuple[Text, object]]:
    """Equal texts can still differ in their base style."""
    return [(line, line.style) for line in lines]


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(self, poller: Poller) -> None:
        # The terminal's own colours suit its background, light or dark.
        super().__init__(ansi_color=True)
        self._poller = poller
        self._to_confirm: Record | None = None
        self.board = Board(user=poller.look.user)
        self.canvas = Canvas(self.board)

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self._poller.on_update = lambda update: self.post_message(Updated(update))
        if update := self._poller.latest:
            self.board.take(update)
            self.canvas.redraw()

    def on_updated(self, message: Updated) -> None:
        self.board.take(message.update)
        self.canvas.redraw()

    def on_key(self, event: events.Key) -> None:
        board = self.board
        if self._to_confirm:
            if event.key in ("y", "Y"):
                self._poller.ask(self._to_confirm)
            self._to_confirm = board.question = None
        elif event.key == "q":
            self.exit()
        elif event.key in ("c", "h", "r"):
            self._act(event.key)
        elif not board.opened:
            self._browse(event.key)
        elif event.key == "g":
            board.card += 1
        elif event.key in ("escape", "enter", "left", "backspace"):
            self._open(None)
        self.canvas.redraw()

    def on_click(self, event: events.Click) -> None:
        board = self.board
        if not (board.opened or board.question) and 0 <= event.screen_y - board.list_top < board.page:
            board.select(board.first_shown + event.screen_y - board.list_top)
            if event.chain > 1:
                self._open(board.selected)
            self.canvas.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._scroll("down")

    def on_mouse_scroll_up(self) -> None:
        self._scroll("up")

    def _scroll(self, key: str) -> None:
        if not (self.board.opened or self.board.question):
            self._browse(key)
            self.canvas.redraw()

    def _browse(self, key: str) -> None:
        board, look = self.board, self._poller.look
        everything = len(board.listed)
        steps = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -board.page, "pagedown": board.page}
        steps |= {"home": -everything, "end": everything}
        if key in steps:
            board.select(board.place + steps[key])
        elif key in ("enter", "right") and board.subject:
            self._open(board.selected)
        elif key == "u":
            board.next_user()
        # The daemon explains each job that it lists, so it is asked only for as many as are in reach.
        reach = min(MAX_LISTED, board.place + 2 * board.page)
        wanted = look.but(user=board.user, waiting=max(look.waiting, reach), ended=max(look.ended, reach))
        if wanted != look:
            self._poller.look = wanted
            self._poller.ask()

    def _open(self, any_id: int | None) -> None:
        self.board.opened, self.board.card = any_id, 0
        self._poller.follow(any_id)

    def _act(self, key: str) -> None:
        if not (subject := self.board.subject):
            return
        if key == "h":
            held = subject.counts.get(State.HELD) if isinstance(subject, SweepView) else subject.state is State.HELD
            self._poller.ask((Release if held else Hold)(ids=(subject.id,)))
            return
        what = f"{subject.user}'s {'sweep' if isinstance(subject, SweepView) else 'job'} {subject.id}"
        mine = rights.is_me(subject.user)
        if key == "c" and (mine or rights.may_be_admin(self._poller.home)):
            self._to_confirm = Cancel(ids=(subject.id,))
            self.board.question = f"Cancel {what} ({subject.name})?"
        elif key == "c":
            self.board.say(f"You cannot cancel {what}: only they or an administrator can.")
        elif mine:
            self._to_confirm = Rerun(id=subject.id, amendment=Amendment(), environment=dict(os.environ))
            self.board.question = f"Rerun {what} ({subject.name})?"
        else:
            self.board.say(f"You cannot rerun {what}: only they can.")
