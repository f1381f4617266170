"""`gpuq show`."""

import time
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.client.connection import Client
from gpuq.display.facts import Facts, job_facts, member_lines, sweep_facts
from gpuq.protocol import ListMembers, Show
from gpuq.records.views import JobView, Members, Shown

FIRST_MEMBERS = 12


def show(
    job: options.LatestId = None,
    everything: Annotated[bool, Option("--all", "-a", help="Every job of a sweep.")] = False,
    json: options.Json = False,
) -> None:
    """Show why a job waits, where it runs and what it used; or how a sweep's jobs have fared."""
    with Client.start() as client:
        subject, members = client.call(Show(id=job), Shown).subject, []
        if not isinstance(subject, JobView):
            pages = client.stream(ListMembers(id=subject.id, first=None if everything else FIRST_MEMBERS), Members)
            members = [member for page in pages for member in page.jobs]
    if isinstance(subject, JobView):
        print_json(subject) if json else _print_facts(job_facts(subject, time.time()))
    elif json:
        print_json(subject, jobs=[member.model_dump() for member in members])
    else:
        _print_facts(sweep_facts(subject))
        print("", *member_lines(members), sep="\n")
        if not everything and subject.size > len(members):
            say(f"and {subject.size - len(members):,} more: gpuq show {subject.id} --all")


def _print_facts(facts: Facts) -> None:
    # Long lines are left whole, so that a command or a path can be copied.
    for label, value in facts:
        for place, line in enumerate([value] if isinstance(value, str) else value or ()):
            say(f"{'' if place else label:<10} {line}")
