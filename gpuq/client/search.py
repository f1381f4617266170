"""Reads a search to its end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched

from gpuq.client.connection import Client
from gpuq.errors import Refused, Unavailable
from gpuq.models.found import Found, FoundJob
from gpuq.models.search import MAX_NAMED_IDS, Criteria
from gpuq.models.views import Shown
from gpuq.protocol import MAX_LISTED, MAX_OFFSET, Search, Show
from gpuq.text import count


def pages(client: Client, criteria: Criteria, most: int | None = None) -> Iterator[Found]:
    """The `most` newest matches, or all. The first page has the total."""
    before, left = None, most
    while True:
        limit = MAX_LISTED if left is None else min(left, MAX_LISTED)
        yield (page := client.call(Search(criteria=criteria, limit=limit, before=before), Found))
        if len(page.ids) < limit or left == limit:
            return
        before, left = page.ids[-1], left and left - limit


def complete(page: Found) -> Found:
    """For a caller that must not act on a part of the jobs."""
    if page.silent_hosts:
        hosts = ", ".join(page.silent_hosts)
        raise Unavailable(f"No word from {hosts}, so not all jobs can be found: try again later, or go by ids.")
    return page


def find_jobs(client: Client, criteria: Criteria) -> Iterator[FoundJob]:
    """Every match, newest first. It fails if a host does not answer."""
    for page in pages(client, criteria):
        yield from complete(page).jobs


def ids_among(client: Client, ids: Iterable[int], criteria: Criteria) -> set[int]:
    """Those of these jobs, and of these sweeps' members, that meet the criteria."""
    found = set[int]()
    for batch in batched(ids, MAX_NAMED_IDS, strict=False):
        found.update(client.call(Search(criteria=criteria.but(ids=batch), limit=MAX_OFFSET, ids_only=True), Found).ids)
    return found


def jobs_under(client: Client, ids: Sequence[int]) -> list[FoundJob]:
    """These jobs and these sweeps' members, oldest first."""
    batches = batched(ids, MAX_NAMED_IDS, strict=False)
    jobs = {job.id: job for batch in batches for job in find_jobs(client, Criteria(ids=batch))}
    return [jobs[job_id] for job_id in sorted(jobs)]


def readable_jobs(ids: Sequence[int], warn: Callable[[str], None]) -> list[FoundJob]:
    """Those under these ids whose logs the caller may read, of which there must be one. A range can hold others."""
    with Client.start() as client:
        jobs = jobs_under(client, ids)
        found = {any_id for job in jobs for any_id in (job.id, job.sweep)}
        if missing := [any_id for any_id in ids if any_id not in found]:
            client.call(Show(id=missing[0], brief=True), Shown)  # its refusal says why
            raise Refused(f"The jobs of {missing[0]} are no longer in the history: their logs may still be there.")
    readable, others = [job for job in jobs if job.argv], [job for job in jobs if not job.argv]
    if not readable:
        raise Refused(f"Job {others[0].id} is {others[0].user}'s: only they or an administrator can read its log.")
    if others:
        warn(f"Left out: {count(len(others), 'job')} of other people, such as {others[0].id}.")
    return readable
