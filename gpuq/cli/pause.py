"""`gpuq pause`."""

from gpuq.cli import options
from gpuq.cli.output import say
from gpuq.client.connection import ask
from gpuq.protocol import Message, Pause


def pause(jobs: options.JobIds) -> None:
    """Pause running PyTorch jobs between two steps, until `gpuq release`.

    A paused job loses nothing. It hands back most of its GPU memory, which short
    jobs may use, and its time limit and its charge stop.
    """
    say(ask(Pause(ids=options.resolve_ids(jobs)), Message).text)
