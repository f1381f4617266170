"""`gpuq cancel`, `hold`, `release` and `edit`."""

from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import say
from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.models.spec import JobSpec, Use
from gpuq.protocol import Amendment, Cancel, Edit, Hold, Message, Release
from gpuq.units import parse_ids


def cancel(
    jobs: options.OptionalIds = None,
    all_mine: Annotated[bool, Option("--all", help="All your own jobs.")] = False,
    user: options.User = None,
) -> None:
    """Stop jobs, or take them out of the queue.

    A running job's processes get SIGTERM, and SIGKILL after the grace period.
    An administrator clears one person's jobs with --all --user NAME.
    """
    if user is not None and (jobs or not all_mine):
        raise Refused(f"--user goes with --all and no ids: `gpuq cancel --all --user {user}` cancels all their jobs.")
    if (not jobs and not all_mine) or jobs == ["all"]:
        raise Refused("Say what to cancel: `gpuq cancel 12`, or `gpuq cancel --all` for all your jobs.")
    request = Cancel(ids=parse_ids(jobs or ()), all_mine=all_mine) if user is None else Cancel(all_of=user)
    say(ask(request, Message).text)


def hold(jobs: options.JobIds) -> None:
    """Keep waiting jobs from starting."""
    say(ask(Hold(ids=parse_ids(jobs)), Message).text)


def release(jobs: options.JobIds) -> None:
    """Let held jobs start."""
    say(ask(Release(ids=parse_ids(jobs)), Message).text)


@options.job_options(Use.EDIT)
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
