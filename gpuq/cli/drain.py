"""`gpuq drain`, `gpuq resume` and `gpuq retire`."""

from typing import Annotated

from typer import Argument, Option

from gpuq.cli.output import say
from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.protocol import Drain, Message, Resume, Retire
from gpuq.units import parse_numbers

Indices = Annotated[list[str] | None, Argument(metavar="[GPU]...", help="By default, the whole machine.")]


def _indices(words: list[str] | None) -> tuple[int, ...]:
    return parse_numbers(",".join(words), "GPU") if words else ()


def drain(
    gpus: Indices = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Shown to everyone in status.")] = None,
) -> None:
    """Start no more jobs, and let the running ones finish.

    \b
    gpuq drain --reason "driver upgrade at noon"
    gpuq drain 2 --reason "new fan"
    """
    say(ask(Drain(gpus=_indices(gpus), reason=reason or None), Message).text)


def resume(gpus: Indices = None) -> None:
    """Start jobs again after a drain. For a held job, use release.

    With no GPU it lifts the drain of the whole machine, and GPUs that were drained by number stay drained.
    If the machine is not drained, it lifts theirs.
    """
    say(ask(Resume(gpus=_indices(gpus)), Message).text)


def retire(host: Annotated[str, Argument(metavar="HOST")]) -> None:
    """Give up a host that will not return, and the jobs that it had."""
    if not 0 < len(name := host.strip().lower()) <= 63:
        raise Refused("That is no host's name: `gpuq status` lists the hosts.")
    say(ask(Retire(host=name), Message).text)
