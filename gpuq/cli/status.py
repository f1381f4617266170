"""`gpuq status`."""

import gc
from json import dumps
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.models.base import Record
from gpuq.models.views import Alike, Lines, Status, in_order
from gpuq.protocol import MAX_LISTED, ListWaiting, Look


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
        from gpuq.ui.terminal.watch import watch_status

        watch_status(user)
        return
    gc.disable()  # a long list makes no garbage, and each collection would walk all of it
    live_view, more = _fetch(user, json or everything)
    if json:
        print(_as_json(live_view, more))
    else:
        from gpuq.ui.terminal.status_screen import status_lines  # JSON needs no rich
        from gpuq.ui.terminal.tables import Screen

        screen = Screen()
        screen.show(status_lines(live_view, everything, screen, more=more))


def _fetch(user: str | None, everything: bool) -> tuple[Status, list[Alike]]:
    with Client.start() as client:
        if not everything:
            return client.call(Look(user=user), Status), []
        live_view, more = client.call(Look(user=user, ended=MAX_LISTED), Status), list[Alike]()
        for page in client.stream(ListWaiting(user=user), Lines):
            more += [page.alike] if page.alike else map(Alike.alone, page.jobs or ())
    return live_view, more


def _as_json(live_view: Status, more: list[Alike]) -> str:
    """Put together as text, so that what alike jobs share is encoded once."""

    def members(record: Record, *left_out: str) -> str:
        return dumps(record.model_dump(exclude=set(left_out)))[1:-1]

    alike = in_order(more, live_view, lambda line: members(line, "id", "name", "submitted_at"))
    jobs = (
        *(members(job) for job in live_view.jobs if not job.state.ended),
        *(f'"id": {job_id}, "name": {dumps(name)}, "submitted_at": {at}, {rest}' for job_id, name, at, rest in alike),
        *(members(job) for job in live_view.jobs if job.state.ended),
    )
    return f'{{{members(live_view, "jobs")}, "jobs": [{", ".join(f"{{{job}}}" for job in jobs)}]}}'
