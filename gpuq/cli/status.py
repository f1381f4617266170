"""`gpuq status`."""

from typing import Annotated

from typer import Option

from gpuq.cli.output import print_json
from gpuq.client.connection import Client
from gpuq.errors import Refused
from gpuq.protocol import MAX_LISTED, ListWaiting, Look
from gpuq.records.views import Lines, Status


def status(
    user: Annotated[str | None, Option("--user", "-u", metavar="NAME", help="Only this person's jobs.")] = None,
    everything: Annotated[bool, Option("--all", "-a", help="Every waiting job, and the last 200 ended.")] = False,
    json: Annotated[bool, Option("--json", help="Print JSON, with all that --all lists.")] = False,
    watch: Annotated[bool, Option("--watch", "-w", help="Keep the screen up to date until Ctrl-C.")] = False,
) -> None:
    """Show the GPUs, and the jobs that run, wait or have just ended."""
    user = user and user.strip()
    if watch:
        if json or everything:
            raise Refused("--watch shows one screenful: use it without --json and --all.")
        from gpuq.top.watch import watch_status

        watch_status(user)
    elif json:
        print_json(_fetch(user, everything=True))
    else:
        picture = _fetch(user, everything)
        from gpuq.display.status_screen import status_lines  # JSON needs no rich
        from gpuq.display.tables import Screen

        screen = Screen()
        screen.show(status_lines(picture, everything, screen))


def _fetch(user: str | None, everything: bool) -> Status:
    with Client.start() as client:
        if not everything:
            return client.call(Look(user=user), Status)
        picture = client.call(Look(user=user, ended=MAX_LISTED), Status)
        listed = {job.id for job in picture.jobs}
        pages = client.stream(ListWaiting(user=user), Lines)
        more = [job for page in pages for job in page.jobs if job.id not in listed]
    ended = [job for job in picture.jobs if job.state.ended]
    return picture.but(jobs=(*(job for job in picture.jobs if not job.state.ended), *more, *ended))
