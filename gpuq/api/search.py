"""`gpuq.history`."""

import os
import warnings
from collections.abc import Iterable
from datetime import date, timedelta

from gpuq.api.arguments import refusing_invalid
from gpuq.api.jobs import Sweep
from gpuq.client.connection import Client
from gpuq.client.history import parse_criteria
from gpuq.client.search import pages
from gpuq.errors import Refused
from gpuq.models.found import FoundJob

type Texts = Iterable[str] | str
type Moment = str | date | timedelta | None


def history(
    name: Texts = (),
    *,
    user: Texts = (),
    state: Texts = (),
    since: Moment = None,
    until: Moment = None,
    folder: str | os.PathLike[str] | None = None,
    sweep: Sweep | int | str | None = None,
    limit: int | None = None,
) -> list[FoundJob]:
    """What `gpuq history` finds, newest first: every match, or the first `limit`."""
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise Refused(f"limit={limit!r} is not a number of jobs: give 1 or more, or leave it out.")
    with refusing_invalid():
        criteria = parse_criteria(
            _texts(name),
            _texts(user),
            _texts(state),
            _moment(since),
            _moment(until),
            None if folder is None else os.fsdecode(folder),
            None if sweep is None else str(getattr(sweep, "id", sweep)),
        )
    with Client.start() as client:
        found = list(pages(client, criteria, limit))
    if silent := {host for page in found for host in page.silent_hosts}:
        warnings.warn(f"No word from {', '.join(sorted(silent))}: the jobs there are left out.", stacklevel=2)
    return [job for page in found for job in page.jobs]


def _texts(given: object) -> list[str]:
    if given is None:
        return []
    return list(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else [str(given)]


def _moment(given: Moment) -> str | None:
    if isinstance(given, timedelta):
        return f"{given.total_seconds():f}s"
    return None if given is None else str(given)
