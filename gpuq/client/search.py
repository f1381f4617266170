"""Reads a search to its end."""

from collections.abc import Iterable, Iterator
from itertools import batched

from gpuq.client.connection import Client
from gpuq.errors import Unavailable
from gpuq.models.found import Found, FoundJob
from gpuq.models.search import MAX_NAMED_IDS, Criteria
from gpuq.protocol import MAX_LISTED, MAX_OFFSET, Search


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
