"""`gpuq show`."""

import time

from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.client.connection import ask
from gpuq.display.facts import job_facts, sweep_facts
from gpuq.protocol import Show
from gpuq.records.views import JobView, Shown


def show(job: options.LatestId = None, json: options.Json = False) -> None:
    """Show one job or sweep: why it waits, where it runs, and what it used."""
    subject = ask(Show(id=job), Shown).subject
    if json:
        print_json(subject)
        return
    now = time.time()
    # Long lines are left whole, so that a command or a path can be copied.
    for label, value in job_facts(subject, now) if isinstance(subject, JobView) else sweep_facts(subject):
        for place, line in enumerate([value] if isinstance(value, str) else value or ()):
            say(f"{'' if place else label:<10} {line}")
