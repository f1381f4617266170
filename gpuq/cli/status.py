"""`gpuq status`."""

import gc
import sys
import time
from contextlib import suppress
from itertools import batched, chain
from json import dumps
from json.encoder import encode_basestring_ascii as quoted
from typing import Annotated

from typer import Option
lazy from rich.live import Live
lazy from rich.text import Text

from gpuq.cli import options
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.base import Record
from gpuq.models.states import State
from gpuq.models.views import Alike, Lines, Status, in_order
from gpuq.protocol import MAX_LISTED, ListWaiting, Look
lazy from gpuq.client.feed import REFRESH_S, Feed
lazy from gpuq.ui.terminal.status_screen import status_lines
lazy from gpuq.ui.terminal.tables import Screen, text

# One string for a long list would take longer to copy than to make.
JOBS_A_WRITE = 100


def status(
    user: options.User = None,
    everything: Annotated[bool, Option("--all", "-a", help="All that runs or waits, and the last 200 ended.")] = False,
    json: Annotated[bool, Option("--json", help="Print JSON, with all that --all lists.")] = False,
    watch: Annotated[bool, Option("--watch", "-w", help="Keep the screen up to date until Ctrl-C.")] = False,
) -> None:
    """Show the GPUs, and the jobs that run, wait or have just ended."""
    if watch:
        if json or everything:
            raise Refused("--watch shows one screenful: use it without --json and --all.")
        _watch(user)
        return
    gc.disable()  # a long list leaves no garbage, and each collection would scan all of it
    everything, more = everything or json, list[Alike]()
    with Client.start() as client:
        if everything:
            client.send(ListWaiting(user=user))
        screen = None if json else Screen()  # rich is imported while the daemon works
        while everything and (page := client.receive(Lines)):
            more += [page.alike] if page.alike else map(Alike.alone, page.jobs or ())
        # Asked last, so that it has any job that has started or ended meanwhile.
        status = client.call(Look(user=user, ended=MAX_LISTED) if everything else Look(user=user), Status)
    if screen:
        screen.show(status_lines(status, everything, screen, more=more))
    else:
        _print_json(status, more)


def _print_json(status: Status, more: list[Alike]) -> None:
    """Joins the JSON as text, so that the fields that many waiting jobs have in common are encoded only once."""

    def members(record: Record, *left_out: str) -> str:
        return dumps(record.model_dump(exclude=set(left_out)))[1:-1]

    waiting = in_order(more, status, lambda line: members(line, "id", "name", "submitted_at", "place"))
    jobs = chain(
        (members(job) for job in status.jobs if job.state is State.RUNNING),
        (
            f'"id": {job_id}, "name": {quoted(name)}, "submitted_at": {at}, "place": {place or "null"}, {rest}'
            for place, job_id, name, at, rest in waiting
        ),
        (members(job) for job in status.jobs if job.state.ended),
    )
    sys.stdout.write(f'{{{members(status, "jobs")}, "jobs": [')
    for number, batch in enumerate(batched(jobs, JOBS_A_WRITE, strict=False)):
        sys.stdout.write(f"{', ' * bool(number)}{{{'}, {'.join(batch)}}}")
    print("]}")


def _watch(user: str | None) -> None:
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
