"""`gpuq rerun`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, remark
from gpuq.cli.submit import report_submitted
from gpuq.client.connection import Client, ask
from gpuq.client.naming import ENDED, resolve_ids
from gpuq.errors import Refused
from gpuq.models.spec import JobSpec, Use
from gpuq.models.states import State
from gpuq.protocol import Amendment, Rerun, Show, Submitted
from gpuq.submission.command import current_environment
from gpuq.submission.submit import keep_snapshot
lazy from gpuq.client.history import parse_criteria
lazy from gpuq.client.search import find_jobs
lazy from gpuq.models.found import FoundJob
lazy from gpuq.models.views import Shown

_UNSUCCESSFUL = (State.FAILED, State.CANCELLED)


@options.job_options(
    Use.RERUN,
    after="Start once these have succeeded, in place of the old ones.",
    after_any="Start once these have ended, in place of the old ones.",
)
def rerun(
    spec: JobSpec,
    jobs: options.OptionalIds = None,
    failed: Annotated[bool, Option("--failed", help="Only those that failed or were cancelled.")] = False,
    since: Annotated[
        str | None, Option(metavar="TIME", help="With --failed: all your jobs that failed since then, such as 12h.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The end of that period.")] = None,
    dependents: Annotated[bool, Option("--dependents", help="Also your jobs that were cancelled behind it.")] = False,
    no_after: Annotated[bool, Option("--no-after", help="Do not wait for what it waited for.")] = False,
    quiet: options.QuietId = False,
    json: options.Json = False,
) -> int:
    """Queue ended jobs or sweeps again, under new ids.

    Each waits for the latest run of each job that it waited for.

    \b
    gpuq rerun 12 --mem 10G
    gpuq rerun 12 --dependents
    gpuq rerun 40 --failed
    gpuq rerun --failed --since yesterday
    """
    if bool(jobs) == (since is not None) or (until and jobs) or not (jobs or failed):
        raise Refused("Give either ids, as in `gpuq rerun 12`, or a period, as in `gpuq rerun --failed --since 12h`.")
    named = resolve_ids(jobs or (), _UNSUCCESSFUL if failed else ENDED)
    ids = _failed_in_period(since, until) if since is not None else named if len(named) == 1 else _among(named, failed)
    if not ids:
        remark("Nothing has failed that is still to be run again.")
    template = Rerun(
        id=1,
        amendment=Amendment(**spec.given()),
        failed_only=failed,
        no_after=no_after,
        dependents=dependents,
        environment=current_environment(),
    )
    done, problems = set[int](), 0
    for any_id in (any_id for any_id in ids if any_id not in done):
        try:
            submitted = ask(template.but(id=any_id), Submitted)
        except Refused as error:
            if len(ids) == 1:
                raise
            remark(f"gpuq: Job {any_id} is left out. {error}")
            problems += 1
            continue
        done.update(submitted.dependents)
        for each in (submitted, *submitted.dependents.values()):
            keep_snapshot(each)
        if json:
            print_json(submitted, in_place_of=any_id)
        else:
            report_submitted(submitted, quiet, json, "" if len(named) == 1 else f"In place of {any_id}: ")
        for text in submitted.left_out:
            remark(f"gpuq: {text}")
            problems += 1
    return int(bool(problems))


def _among(ids: Sequence[int], failed_only: bool) -> list[int]:
    """Oldest first, so that a job follows the rerun of what it waited for. An unknown id refuses them all."""
    chosen, covered = [], range(0)
    with Client.start() as client:
        for any_id in sorted(ids):
            if any_id in covered:
                continue
            shown = client.call(Show(id=any_id, brief=True), Shown)
            if sweep := shown.sweep:
                covered = range(sweep.id, sweep.id + sweep.size + 1)
            if not failed_only or any(map(sweep.counts.get if sweep else [shown.subject.state].count, _UNSUCCESSFUL)):
                chosen.append(any_id)
    return chosen


def _failed_in_period(since: str, until: str | None) -> list[int]:
    """Leaves out a job that has been run again since, and one that was cancelled, which someone meant to do."""
    period = parse_criteria(since=since, until=until)
    seen, by_sweep = set[int](), defaultdict[int | None, list[int]](list)
    with Client.start() as client:
        for job in find_jobs(client, period.but(mine=True, until=None)):  # newest first
            is_latest = (origin := job.rerun_of or job.id) not in seen
            seen.add(origin)
            in_period = job.ended_at and job.ended_at <= (period.until or math.inf)
            if is_latest and in_period and job.state is State.FAILED and _can_be_rerun(job):
                by_sweep[job.sweep].append(job.id)
        ids = by_sweep.pop(None, [])
        for sweep_id, members in by_sweep.items():
            sweep = client.call(Show(id=sweep_id, brief=True), Shown).sweep
            assert sweep
            ids += [sweep.id] if len(members) == sum(sweep.counts.get(each, 0) for each in _UNSUCCESSFUL) else members
    return sorted(ids)


def _can_be_rerun(job: FoundJob) -> bool:
    """One with no log ran in a terminal, and the call of a function goes with its executor."""
    return bool(job.log) and not any(word.endswith("/gpuq_call.py") for word in (job.argv or ())[:3])
