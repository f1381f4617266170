"""`gpuq status --watch`."""

import time
from contextlib import suppress

from rich.live import Live
from rich.text import Text

from gpuq.client.feed import REFRESH_S, Feed
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.protocol import Look
from gpuq.ui.terminal.status_screen import status_lines
from gpuq.ui.terminal.tables import Screen, text


def watch_status(user: str | None) -> None:
    console = Screen().console
    if not console.is_terminal:
        raise Refused("--watch needs a terminal: in a script, call `gpuq status --json` in a loop.")
    live = Live(console=console, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), Feed(Home.find()) as feed, live:
        while True:
            live_view = feed.read(Look(user=user))
            lines = status_lines(live_view.status, False, Screen(), live_view.connected)
            lines = [text(f"{time.strftime('%H:%M:%S')}  Ctrl-C ends this", "dim"), *lines]
            if len(lines) > console.height:
                lines[console.height - 1 :] = [text("and more below: gpuq top scrolls", "dim")]
            live.update(Text("\n", no_wrap=True).join(map(Text.assemble, lines)), refresh=True)
            time.sleep(REFRESH_S)
