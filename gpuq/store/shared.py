"""The Redis that several hosts share. It holds only what must pass between them.

Each script is one atomic step, and can be repeated safely after an answer that never came.
"""

import stat
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from rq.job import Job as RqJob
from rq.serializers import JSONSerializer

from gpuq.errors import Refused
from gpuq.policy.experience import Lesson
from gpuq.records.hosts import Bulletin, Ending, Parcel
from gpuq.records.job import ANY_HOST, Result
from gpuq.records.settings import Hosts
from gpuq.store.attempt_queue import AttemptQueue
from gpuq.store.records import KEPT_LESSONS

TIMEOUT_S = 3
ENDING_KEPT_S = 3600
KEPT_ORIGINS = 1_000_000

MEMBERS = "gpuq:lab:members"  # host -> a token from its state folder
LAST_ID = "gpuq:lab:last-id"
ORIGINS = "gpuq:lab:origins"  # "ID:HOST", scored by the first id of each run of ids that one host drew
VERSION = "gpuq:lab:version"  # of the shared queue
PARCELS = "gpuq:lab:parcels"
ENVIRONMENTS = "gpuq:lab:environments"  # by job, from its posting until a host has stored it
PLACES = "gpuq:lab:places"  # job -> "any" while it is in the queue, then the host that took it
TRIPS = "gpuq:lab:trips"  # job -> how often it has been posted
BULLETINS = "gpuq:lab:bulletins"
LESSONS = "gpuq:lab:lessons"
TAKEN = "gpuq:lab:taken:"  # + host: taken, and perhaps not yet stored there
WANTED = "gpuq:lab:wanted:"  # + host: ids whose endings others wait for
ENDING = "gpuq:lab:ending:"  # + id
CARDS = "gpuq:lab:cards:"  # + user: host -> the cards that their jobs are on, for quotas
BELL = "gpuq:lab:bell"
QUESTIONS = "gpuq:lab:questions:"  # + host
RESPONSES = "gpuq:lab:responses:"  # + host

# RQ describes the queue and its jobs here, and never connects.
_RQ = AttemptQueue(f"waiting-{ANY_HOST}", redis.Redis(), serializer=JSONSerializer)
_RQ_JOB = RqJob.redis_job_namespace_prefix

_JOIN = f"""
local host, token, last = ARGV[1], ARGV[2], tonumber(ARGV[3])
local known, drawn = redis.call('HGET', '{MEMBERS}', host), tonumber(redis.call('GET', '{LAST_ID}') or 0)
if known and known ~= token then return 'name' end
if not known then
    if ARGV[4] == 'new' and last > 0 then
        if drawn > 0 then return 'ids' end
        redis.call('ZADD', '{ORIGINS}', 0, '0:' .. host)
    end
    redis.call('HSET', '{MEMBERS}', host, token)
end
if last > drawn then redis.call('SET', '{LAST_ID}', ARGV[3]) end
return 'joined'
"""
_DRAW = f"""
local first = redis.call('INCRBY', '{LAST_ID}', ARGV[2]) - ARGV[2] + 1
local last = redis.call('ZRANGE', '{ORIGINS}', -1, -1)[1]
if not last or string.match(last, ':(.*)') ~= ARGV[1] then
    redis.call('ZADD', '{ORIGINS}', first, first .. ':' .. ARGV[1])
    redis.call('ZREMRANGEBYRANK', '{ORIGINS}', 0, -{KEPT_ORIGINS})
end
return first
"""
_POST = f"""
local host, id, trip = ARGV[1], ARGV[2], ARGV[3]
if tonumber(redis.call('HGET', '{TRIPS}', id) or 0) >= tonumber(trip) then return end
redis.call('HSET', '{TRIPS}', id, trip)
redis.call('HSET', '{PLACES}', id, '{ANY_HOST}')
redis.call('HSET', '{PARCELS}', id, ARGV[4])
redis.call('HSET', '{ENVIRONMENTS}', id, ARGV[5])
redis.call('SREM', '{TAKEN}' .. host, id)
redis.call('HSET', '{_RQ_JOB}' .. id .. '-' .. trip, unpack(ARGV, 6))
redis.call('SADD', '{_RQ.redis_queues_keys}', '{_RQ.key}')
redis.call('RPUSH', '{_RQ.key}', id .. '-' .. trip)
redis.call('INCR', '{VERSION}')
redis.call('PUBLISH', '{BELL}', host)
"""
_TAKE = f"""
local host, id, trip, user, cards, quota = unpack(ARGV)
if quota ~= '' then
    local counts, total = redis.call('HGETALL', '{CARDS}' .. user), tonumber(cards)
    for place = 1, #counts, 2 do
        if counts[place] ~= host then total = total + counts[place + 1] end
    end
    if total > tonumber(quota) then return 0 end
end
if redis.call('LREM', '{_RQ.key}', 1, id .. '-' .. trip) == 0 then return 0 end
if quota ~= '' then redis.call('HSET', '{CARDS}' .. user, host, cards) end
redis.call('DEL', '{_RQ_JOB}' .. id .. '-' .. trip)
redis.call('HSET', '{PLACES}', id, host)
redis.call('SADD', '{TAKEN}' .. host, id)
redis.call('INCR', '{VERSION}')
redis.call('PUBLISH', '{BELL}', host)
return 1
"""
_STOW = f"""
if redis.call('SREM', '{TAKEN}' .. ARGV[1], ARGV[2]) == 1 then
    redis.call('HDEL', '{PARCELS}', ARGV[2])
    redis.call('HDEL', '{ENVIRONMENTS}', ARGV[2])
end
"""


@dataclass(frozen=True)
class News:
    now: float
    last_id: int
    version: int
    wanted: list[int]
    taken: list[int]
    lessons: list[tuple[str, Lesson]]  # with the host that learned each


def connect_shared(settings: Hosts) -> Redis:
    """Whoever can write to this Redis can run jobs as any user, so nothing less than both will do."""
    address = urlsplit(settings.redis or "")
    if address.scheme != "rediss" or address.password or address.query:
        raise Refused("hosts.redis must use TLS, and hold no password or options: write it like rediss://HOST:6380.")
    if not settings.password_file:
        raise Refused("A shared Redis needs a password: put it in a file of root's, and set hosts.password_file.")
    path = Path(settings.password_file)
    try:
        status, password = path.stat(), path.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise Refused(f"hosts.password_file cannot be read ({error}): correct its path.") from None
    if status.st_uid or stat.S_IMODE(status.st_mode) & 0o077 or not password:
        raise Refused(f"{path} must hold the password, and be root's alone: chown root and chmod 600 it.")
    try:
        return Redis.from_url(
            address.geturl(),
            password=password,
            ssl_ca_certs=settings.ca_file,
            ssl_cert_reqs="required",
            ssl_check_hostname=True,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
    except ValueError as error:
        raise Refused(f"hosts.redis is not an address ({error}): write it like rediss://HOST:6380.") from None


class SharedStore:
    def __init__(self, connection: Redis, host: str) -> None:
        self.redis: Any = connection
        self._host = host
        self._last_lesson = "0"
        self._join, self._draw, self._post, self._take, self._stow = map(
            self.redis.register_script, (_JOIN, _DRAW, _POST, _TAKE, _STOW)
        )

    async def join(self, token: str, last_id: int, first_time: bool) -> None:
        settings = await self.redis.config_get("append*")
        if (settings.get("appendonly"), settings.get("appendfsync")) != ("yes", "always"):
            raise Refused("it could lose jobs in a crash: set `appendonly yes` and `appendfsync always` there")
        answer = await self._join(args=[self._host, token, last_id, "new" if first_time else "again"])
        if answer == b"name":
            raise Refused(f"another machine has joined it as {self._host}: set hosts.name to a name of this one's own")
        if answer == b"ids":
            raise Refused("this host's job ids are in use there: only the first host to join can bring its history")

    async def draw_ids(self, number: int) -> int:
        return int(await self._draw(args=[self._host, number]))

    async def news(self) -> News:
        pipeline = self.redis.pipeline(transaction=False).time().mget(LAST_ID, VERSION)
        pipeline.smembers(WANTED + self._host).smembers(TAKEN + self._host).xread({LESSONS: self._last_lesson})
        (seconds, micros), (last_id, version), wanted, taken, streams = await pipeline.execute()
        entries = streams[0][1] if streams else []
        self._last_lesson = entries[-1][0] if entries else self._last_lesson
        return News(
            now=seconds + micros / 1e6,
            last_id=int(last_id or 0),
            version=int(version or 0),
            wanted=list(map(int, wanted)),
            taken=list(map(int, taken)),
            lessons=[(fields[b"host"].decode(), Lesson.decode(fields[b"lesson"])) for _, fields in entries],
        )

    async def queue(self) -> dict[int, int]:
        """Each waiting job's id, with the number of its trip."""
        return {
            int(job): int(trip) for job, trip in (name.split(b"-") for name in await self.redis.lrange(_RQ.key, 0, -1))
        }

    async def parcels(self, ids: Sequence[int]) -> list[Parcel]:
        return [Parcel.decode(text) for text in await self.redis.hmget(PARCELS, ids) if text] if ids else []

    async def post(self, parcel: Parcel, environment: bytes) -> None:
        assert parcel.job.trip
        job_id, trip = parcel.job.id, parcel.job.trip.number
        described = _RQ.create_job("gpuq.take_job", job_id=f"{job_id}-{trip}", description=f"job {job_id}").to_dict()
        fields = [part for pair in described.items() for part in pair]
        await self._post(args=[self._host, job_id, trip, parcel.encode(), environment, *fields])

    async def take(self, parcel: Parcel, cards: int = 0, quota: int | None = None) -> bool:
        """`cards` is how many its user's jobs would then be on here, and `quota` how many they may have in all."""
        job = parcel.job
        assert job.trip
        return bool(await self._take(args=[self._host, job.id, job.trip.number, job.account.name, cards, quota or ""]))

    async def unpack(self, job_id: int) -> tuple[Parcel, bytes] | None:
        """None unless this host has taken it and not yet stowed it."""
        pipeline = self.redis.pipeline().sismember(TAKEN + self._host, job_id)
        ours, parcel, environment = await pipeline.hget(PARCELS, job_id).hget(ENVIRONMENTS, job_id).execute()
        return (Parcel.decode(parcel), environment) if ours else None

    async def stow(self, job_id: int) -> None:
        await self._stow(args=[self._host, job_id])

    async def locate(self, ids: Sequence[int]) -> dict[int, tuple[str, bool]]:
        """The host that has each, or "any", and whether it was ever posted. Ids that nobody has drawn are left out."""
        pipeline = self.redis.pipeline(transaction=False).get(LAST_ID).hmget(PLACES, ids)
        for any_id in ids:
            pipeline.zrevrangebyscore(ORIGINS, any_id, 0, start=0, num=1)
        last_id, places, *origins = await pipeline.execute()
        return {
            any_id: ((place or origin[0].partition(b":")[2]).decode(), bool(place))
            for any_id, place, origin in zip(ids, places, origins, strict=True)
            if place or (origin and any_id <= int(last_id or 0))
        }

    async def endings(self, ids: Sequence[int]) -> dict[int, Result]:
        texts = await self.redis.mget([f"{ENDING}{any_id}" for any_id in ids])
        return {any_id: Ending.decode(text).result for any_id, text in zip(ids, texts, strict=True) if text}

    async def want(self, owners: Mapping[int, str]) -> None:
        pipeline = self.redis.pipeline()
        for any_id, host in owners.items():
            pipeline.sadd(WANTED + host, any_id)
        await pipeline.publish(BELL, self._host).execute()

    async def announce(self, results: Mapping[int, Result], lessons: Sequence[Lesson]) -> None:
        pipeline = self.redis.pipeline()
        for any_id, result in results.items():
            pipeline.set(f"{ENDING}{any_id}", Ending(result=result).encode(), ex=ENDING_KEPT_S)
            pipeline.srem(WANTED + self._host, any_id)
        for lesson in lessons:
            pipeline.xadd(LESSONS, {"host": self._host, "lesson": lesson.encode()}, maxlen=KEPT_LESSONS)
        await pipeline.publish(BELL, self._host).execute()

    async def swap_bulletins(self, own: Bulletin, users: Collection[str]) -> dict[str, bytes]:
        """`users` are those whose count of cards here has changed. Returns the others' bulletins."""
        pipeline = self.redis.pipeline().hset(BULLETINS, self._host, own.encode())
        for user in users:
            pipeline.hset(CARDS + user, self._host, own.cards.get(user, 0))
        # The host's own subscriber takes this as a sign of life.
        *_, bulletins = await pipeline.publish(RESPONSES + self._host, "").hgetall(BULLETINS).execute()
        return {name: text for host, text in bulletins.items() if (name := host.decode()) != self._host}

    async def forget(self, ids: Sequence[int]) -> None:
        await self.redis.pipeline().hdel(PLACES, *ids).hdel(TRIPS, *ids).execute()
