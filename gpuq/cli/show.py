"""`gpuq show`."""

import time
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, remark, say
from gpuq.client.connection import Client
from gpuq.errors import GpuqError
from gpuq.models.views import JobView, Member, Members, Shown
from gpuq.protocol import ListMembers, Show
from gpuq.ui.facts import Facts, job_facts, member_lines, sweep_facts

FIRST_MEMBERS = 12


def show(
    job: options.LatestId = None,
    everything: Annotated[bool, Option("--all", "-a", help="Every job of a sweep.")] = False,
    json: options.Json = False,
) -> None:
    """Show why a job waits, where it runs and what it used; or how a sweep's jobs have fared."""
    with Client.start() as client:
        subject = client.call(Show(id=job), Shown).subject
        members = None if isinstance(subject, JobView) else _members(client, subject.id, everything)
    if isinstance(subject, JobView):
        print_json(subject) if json else _print_facts(job_facts(subject, time.time()))
    elif json:
        print_json(subject, jobs=members and [member.model_dump() for member in members])
    else:
        _print_facts(sweep_facts(subject))
        if members:
            print("", *member_lines(members), sep="\n")
        if members is not None and not everything and subject.size > len(members):
            say(f"and {subject.size - len(members):,} more: gpuq show {subject.id} --all")


def _members(client: Client, sweep_id: int, everything: bool) -> list[Member] | None:
    """Returns None if the jobs cannot be listed. Listing needs Redis, while the rest of `show` works without it."""
    try:
        pages = client.stream(ListMembers(id=sweep_id, first=None if everything else FIRST_MEMBERS), Members)
        return [member for page in pages for member in page.jobs]
    except GpuqError as error:
        if everything:
            raise
        remark(f"gpuq: {error}")
        return None


def _print_facts(facts: Facts) -> None:
    # Long lines are left whole, so that a command or a path can be copied.
    for label, value in facts:
        for place, line in enumerate([value] if isinstance(value, str) else value or ()):
            say(f"{'' if place else label:<10} {line}")
