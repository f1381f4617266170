"""`gpuq requeue`."""

import os

from gpuq.cli import options
from gpuq.cli.output import say
from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.protocol import Message, Requeue


def requeue(jobs: options.OptionalIds = None) -> None:
    """Stop running jobs, and queue them again under the same ids.

    A job gets its --signal, or SIGTERM, and the grace period. Its log is kept, and no retry is used.
    Inside a job, leave out the id, and save first: the job is ended within ten seconds.
    """
    if not (words := jobs or os.environ.get("GPUQ_JOB_ID", "").split()):
        raise Refused("Say what to requeue, as in `gpuq requeue 12`: only inside a job can the id be left out.")
    say(ask(Requeue(ids=options.resolve_ids(words)), Message).text)
