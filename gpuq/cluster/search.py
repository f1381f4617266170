"""A search of every host's jobs."""

import asyncio

from gpuq.cluster.membership import Link
from gpuq.cluster.relay import Relay
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Parts, ThisHost
from gpuq.models.found import Found
from gpuq.protocol import Search

# Two rounds of this are shorter than the time that the dashboard waits for an answer.
TIMEOUT_S = 2


async def search_all_hosts(here: ThisHost, link: Link, relay: Relay, caller: Caller, request: Search) -> Parts:
    silent = set(link.roster.unreadable)

    async def ask(question: Search) -> list[Found]:
        # All at once, since a job that another host takes between the two answers would be in neither.
        own, answers = await asyncio.gather(
            here.ask(caller, question, Found), relay.ask_all(caller, question, Found, TIMEOUT_S)
        )
        silent.update(link.roster.heartbeats.keys() - answers.keys())
        others = (page.but(jobs=tuple(job.but(elsewhere=True) for job in page.jobs)) for (page,) in answers.values())
        return [*others, own]

    # No host knows where a later page begins among the others' jobs, so the ids up to it are fetched first.
    end = request.offset + request.limit
    pages = await ask(request.but(offset=0, limit=end, ids_only=True) if request.offset else request)
    total = None if request.before else sum(page.total or 0 for page in pages)
    ids = sorted({any_id for page in pages for any_id in page.ids}, reverse=True)[request.offset : end]
    if request.offset and ids and not request.ids_only:
        pages = await ask(request.but(offset=0, before=ids[0] + 1))
    # A job that has just been taken can be listed twice, and then only the host that runs it names a host.
    lines = sorted((job for page in pages for job in page.jobs), key=lambda job: job.host is not None)
    jobs, sweeps = {job.id: job for job in lines}, {sweep.id: sweep for page in pages for sweep in page.sweeps}
    yield Found(
        ids=tuple(ids),
        jobs=tuple(filter(None, map(jobs.get, ids))),
        sweeps=tuple(filter(None, map(sweeps.get, ids))),
        total=total,
        silent_hosts=tuple(sorted(silent)),
    )
