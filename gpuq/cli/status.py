"""`gpuq status`."""

import gc
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.protocol import MAX_LISTED, ListWaiting, Look
from gpuq.records.views import Alike, Lines, Status, in_order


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
        from gpuq.top.watch import watch_status

        watch_status(user)
        return
    gc.disable()  # a long list makes no garbage, and each collection would walk all of it
    picture, more = _fetch(user, json or everything)
    if json:
        print_json(picture, jobs=list(_as_json(picture, more)))
    else:
        from gpuq.display.status_screen import status_lines  # JSON needs no rich
        from gpuq.display.tables import Screen

        screen = Screen()
        screen.show(status_lines(picture, everything, screen, more=more))


def _fetch(user: str | None, everything: bool) -> tuple[Status, list[Alike]]:
    with Client.start() as client:
        if not everything:
            return client.call(Look(user=user), Status), []
        picture, more = client.call(Look(user=user, ended=MAX_LISTED), Status), list[Alike]()
        for page in client.stream(ListWaiting(user=user), Lines):
            more += [page.alike] if page.alike else map(Alike.alone, page.jobs)
    return picture, more


def _as_json(picture: Status, more: list[Alike]) -> Iterator[dict[str, Any]]:
    yield from (job.model_dump() for job in picture.jobs if not job.state.ended)
    for job_id, name, submitted_at, shared in in_order(more, picture, lambda line: line.model_dump()):
        yield shared | {"id": job_id, "name": name, "submitted_at": submitted_at}
    yield from (job.model_dump() for job in picture.jobs if job.state.ended)
