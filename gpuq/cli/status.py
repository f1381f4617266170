"""`gpuq status`."""

from typing import Annotated

from typer import Option

from gpuq.cli.output import print_json
from gpuq.client.connection import Client
from gpuq.protocol import ListWaiting, Look
from gpuq.records.views import Lines, Status


def status(
    user: Annotated[str | None, Option("--user", "-u", metavar="NAME", help="Only this person's jobs.")] = None,
    everything: Annotated[bool, Option("--all", "-a", help="Every waiting job, and the last 200 ended.")] = False,
    json: Annotated[bool, Option("--json", help="Print JSON, with all that --all lists.")] = False,
) -> None:
    """Show the GPUs, and the jobs that run, wait or have just ended."""
    picture = _fetch(user and user.strip(), everything or json)
    if json:
        print_json(picture)
    else:
        from gpuq.cli.status_screen import draw  # JSON needs no rich

        draw(picture, everything)


def _fetch(user: str | None, everything: bool) -> Status:
    with Client.start() as client:
        if not everything:
            return client.call(Look(user=user), Status)
        picture = client.call(Look(user=user, ended=200), Status)
        listed = {job.id for job in picture.jobs}
        pages = client.stream(ListWaiting(user=user), Lines)
        more = [job for page in pages for job in page.jobs if job.id not in listed]
    ended = [job for job in picture.jobs if job.state.ended]
    return picture.but(jobs=(*(job for job in picture.jobs if not job.state.ended), *more, *ended))
