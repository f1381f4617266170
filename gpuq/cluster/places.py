"""Where a job is: on a host, by name; in the shared queue, ANY_HOST; or on its way there, UNPOSTED."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from redis import RedisError

from gpuq.cluster.exchange import SILENT, Exchange
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.lookup import find, job_of
from gpuq.errors import Refused, Unavailable
from gpuq.models.job import UNPOSTED


async def places_of(daemon: Daemon, exchange: Exchange, ids: Iterable[int]) -> dict[int, str]:
    """An id that names nothing counts as this host's, which then says so."""
    places = {any_id: await _by_own_records(daemon, exchange.name, any_id) for any_id in ids}
    if unknown := [any_id for any_id, place in places.items() if not place]:
        with needing_redis(exchange, unknown):
            places |= await exchange.queue.locate(unknown)
    return {any_id: place or exchange.name for any_id, place in places.items()}


@contextmanager
def needing_redis(exchange: Exchange, ids: Sequence[int]) -> Iterator[None]:
    """For what is asked about jobs that are elsewhere."""
    if not exchange.problem:
        with suppress(RedisError, OSError):
            yield
            return
    raise Unavailable(f"Job {ids[0]} is not on this host, and {exchange.problem or SILENT}: try again later.")


async def _by_own_records(daemon: Daemon, name: str, any_id: int) -> str | None:
    with suppress(Refused):
        away = job_of(await find(daemon, any_id)).away
        return {None: name, UNPOSTED: UNPOSTED}.get(away)
    return None
