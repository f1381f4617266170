"""The commands that change jobs (`cancel`, `hold`, `release`, `edit`) or the machine (`drain`, `resume`, `retire`)."""

from typing import Annotated

from typer import Argument, Option

from gpuq.cli import options
from gpuq.cli.output import say
from gpuq.client.connection import ask
from gpuq.client.naming import resolve_ids
from gpuq.errors import Refused
from gpuq.models.signals import signal_number
from gpuq.models.spec import JobSpec, Use
from gpuq.models.states import State
from gpuq.protocol import Amendment, Cancel, Drain, Edit, Hold, Message, Release, Resume, Retire
from gpuq.units import parse_numbers


def cancel(
    jobs: options.OptionalIds = None,
    all_mine: Annotated[bool, Option("--all", help="All your own jobs.")] = False,
    user: options.User = None,
    signal: Annotated[
        str | None, Option("--signal", "-s", metavar="SIG", help="Only send this, such as USR1. KILL also cancels.")
    ] = None,
) -> None:
    """Stop jobs, or take them out of the queue.

    A running job's processes get SIGTERM, and SIGKILL after the grace period.
    An administrator clears one person's jobs with --all --user NAME.
    """
    if user is not None and (jobs or not all_mine):
        raise Refused(f"--user goes with --all and no ids: `gpuq cancel --all --user {user}` cancels all their jobs.")
    if (not jobs and not all_mine) or jobs == ["all"]:
        raise Refused("Say what to cancel: `gpuq cancel 12`, or `gpuq cancel --all` for all your jobs.")
    request = Cancel(ids=resolve_ids(jobs or ()), all_mine=all_mine) if user is None else Cancel(all_of=user)
    if signal is not None and not signal_number(signal):
        raise Refused(f"--signal {signal[:100]!r} is not a signal: give a name such as USR1, or a number.")
    say(ask(request.but(signal=signal_number(signal) if signal else None), Message).text)


def hold(jobs: options.JobIds) -> None:
    """Keep waiting jobs from starting."""
    say(ask(Hold(ids=resolve_ids(jobs, [State.QUEUED])), Message).text)


def release(jobs: options.JobIds) -> None:
    """Let held jobs start, and paused jobs go on."""
    say(ask(Release(ids=resolve_ids(jobs, [State.HELD])), Message).text)


@options.job_options(
    Use.EDIT, after="Also wait until these have succeeded.", after_any="Also wait until these have ended."
)
def edit(
    spec: JobSpec,
    job: options.JobId,
    front: Annotated[bool, Option("--front", help="Put it before everyone's jobs; for administrators.")] = False,
) -> None:
    """Change a waiting job, which keeps its place, or a running job's time limit.

    \b
    gpuq edit 12 --mem 4G
    gpuq edit 7 --time 3d
    """
    if not spec.given() and not front:
        raise Refused(f"Say what to change: for example, `gpuq edit {job} --mem 4G`.")
    say(ask(Edit(id=job, amendment=Amendment(**spec.given(), front=front or None)), Message).text)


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
    """Start jobs again after a drain. For a held or paused job, use release.

    With no GPU it lifts the drain of the whole machine, and GPUs that were drained by number stay drained.
    If the machine is not drained, it lifts theirs.
    """
    say(ask(Resume(gpus=_indices(gpus)), Message).text)


def retire(host: Annotated[str, Argument(metavar="HOST")]) -> None:
    """Give up a host that will not return, and the jobs that it had."""
    if not 0 < len(name := host.strip().lower()) <= 63:
        raise Refused("That is no host's name: `gpuq status` lists the hosts.")
    say(ask(Retire(host=name), Message).text)
