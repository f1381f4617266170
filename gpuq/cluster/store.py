"""The Redis that several hosts share. It holds only what must pass between them.

Each script is one atomic step, and can be repeated safely after an answer that never came.
"""

import asyncio
import ssl
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from rq.job import Job as RqJob
from rq.serializers import JSONSerializer

from gpuq.cluster.messages import Ending, ForwardedJob, Heartbeat, if_readable
from gpuq.errors import Refused
from gpuq.models.job import ANY_HOST, Result
from gpuq.models.settings import Hosts
from gpuq.scheduler.estimator import RunStats
from gpuq.store.attempt_queue import AttemptQueue
from gpuq.store.records import KEPT_PAST_RUNS

TIMEOUT_S = 3
# A new connection blocks the daemon while it loads certificates, so requests share a few.
CONNECTIONS = 6
DISCONNECT_S = 0.2
ENDING_KEPT_S = 3600
KEPT_ORIGINS = 1_000_000

MEMBERS = "gpuq:lab:members"  # host -> a token from its state folder
RETIRED = "gpuq:lab:retired"  # hosts that an administrator has retired
LAST_ID = "gpuq:lab:last-id"
ORIGINS = "gpuq:lab:origins"  # "ID:HOST", scored by the first id of each run of ids that one host drew
VERSION = "gpuq:lab:version"  # goes up with each change of the shared queue
FORWARDED_JOBS = "gpuq:lab:parcels"
ENVIRONMENTS = "gpuq:lab:environments"  # by job, from its posting until a host has stored it
PLACES = "gpuq:lab:places"  # job -> "any" while it is in the queue, then the host that took it
POST_COUNTS = "gpuq:lab:trips"  # job -> how often it has been posted
HEARTBEATS = "gpuq:lab:bulletins"
PAST_RUNS = "gpuq:lab:lessons"
TAKEN = "gpuq:lab:taken:"  # + host: taken, and perhaps not yet stored there
WANTED = "gpuq:lab:wanted:"  # + host: ids whose endings others wait for
ENDING = "gpuq:lab:ending:"  # + id
CARDS = "gpuq:lab:cards:"  # + user: host -> the cards that their jobs are on, for quotas
WAKE_UP = "gpuq:lab:bell"  # a channel that makes every host synchronise now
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
    redis.call('SREM', '{RETIRED}', host)
end
if last > drawn then redis.call('SET', '{LAST_ID}', ARGV[3]) end
return 'joined'
"""
_DRAW = f"""
if tonumber(redis.call('GET', '{LAST_ID}') or 0) < tonumber(ARGV[3]) then return 0 end
local first = redis.call('INCRBY', '{LAST_ID}', ARGV[2]) - ARGV[2] + 1
local last = redis.call('ZRANGE', '{ORIGINS}', -1, -1)[1]
if not last or string.match(last, ':(.*)') ~= ARGV[1] then
    redis.call('ZADD', '{ORIGINS}', first, first .. ':' .. ARGV[1])
    redis.call('ZREMRANGEBYRANK', '{ORIGINS}', 0, -{KEPT_ORIGINS})
end
return first
"""
_POST = f"""
local host, id, number = ARGV[1], ARGV[2], ARGV[3]
if tonumber(redis.call('HGET', '{POST_COUNTS}', id) or 0) >= tonumber(number) then return end
redis.call('HSET', '{POST_COUNTS}', id, number)
redis.call('HSET', '{PLACES}', id, '{ANY_HOST}')
redis.call('HSET', '{FORWARDED_JOBS}', id, ARGV[4])
redis.call('HSET', '{ENVIRONMENTS}', id, ARGV[5])
redis.call('SREM', '{TAKEN}' .. host, id)
redis.call('HSET', '{_RQ_JOB}' .. id .. '-' .. number, unpack(ARGV, 6))
redis.call('SADD', '{_RQ.redis_queues_keys}', '{_RQ.key}')
redis.call('RPUSH', '{_RQ.key}', id .. '-' .. number)
redis.call('INCR', '{VERSION}')
redis.call('PUBLISH', '{WAKE_UP}', host)
"""
_CLAIM = f"""
local host, user, cards, quota = unpack(ARGV)
local counts, elsewhere = redis.call('HGETALL', '{CARDS}' .. user), 0
for place = 1, #counts, 2 do
    if counts[place] ~= host then elsewhere = elsewhere + counts[place + 1] end
end
if elsewhere + cards <= tonumber(quota) then redis.call('HSET', '{CARDS}' .. user, host, cards) end
return elsewhere
"""
_TAKE = f"""
local host, id, number = unpack(ARGV)
if redis.call('LREM', '{_RQ.key}', 1, id .. '-' .. number) == 0 then return 0 end
redis.call('DEL', '{_RQ_JOB}' .. id .. '-' .. number)
redis.call('HSET', '{PLACES}', id, host)
redis.call('SADD', '{TAKEN}' .. host, id)
redis.call('INCR', '{VERSION}')
redis.call('PUBLISH', '{WAKE_UP}', host)
return 1
"""
_CONFIRM = f"""
if redis.call('SREM', '{TAKEN}' .. ARGV[1], ARGV[2]) == 1 then
    redis.call('HDEL', '{FORWARDED_JOBS}', ARGV[2])
    redis.call('HDEL', '{ENVIRONMENTS}', ARGV[2])
end
"""
_RETIRE = f"""
local host = ARGV[1]
if redis.call('HDEL', '{MEMBERS}', host) == 0 then return redis.call('SISMEMBER', '{RETIRED}', host) end
for _, id in ipairs(redis.call('SMEMBERS', '{TAKEN}' .. host)) do
    redis.call('HDEL', '{FORWARDED_JOBS}', id)
    redis.call('HDEL', '{ENVIRONMENTS}', id)
end
for place = 2, #ARGV do redis.call('HDEL', ARGV[place], host) end
redis.call('DEL', '{TAKEN}' .. host, '{WANTED}' .. host)
redis.call('HDEL', '{HEARTBEATS}', host)
redis.call('SADD', '{RETIRED}', host)
return 1
"""


@dataclass(frozen=True)
class SharedState:
    """What a host reads at the start of each round."""

    now: float
    token: str  # under which this host's name has joined; empty if it has not
    last_id: int
    version: int
    retired: set[str]
    wanted: list[int]  # this host's jobs whose endings others wait for
    taken: list[int]  # jobs that this host has taken, and not yet confirmed
    past_runs: list[RunStats]  # of the other hosts


class SharedStore:
    def __init__(self, connection: Redis, host: str) -> None:
        self.redis: Any = connection
        self.host = host
        self._last_run_stats = "0"
        self._join, self._draw, self._post, self._claim, self._take, self._confirm, self._retire = map(
            self.redis.register_script, (_JOIN, _DRAW, _POST, _CLAIM, _TAKE, _CONFIRM, _RETIRE)
        )

    async def join(self, token: str, last_id: int, first_time: bool) -> None:
        # Idle connections may have died unnoticed, and closing a dead one would wait for ever.
        with suppress(TimeoutError, redis.RedisError):
            await asyncio.wait_for(self.redis.connection_pool.disconnect(inuse_connections=False), DISCONNECT_S)
        if not await self._is_durable():
            raise Refused("it could lose jobs in a crash: set `appendonly yes` and `appendfsync always` there")
        answer = await self._join(args=[self.host, token, last_id, "new" if first_time else "again"])
        if answer == b"name":
            raise Refused(f"another machine has joined it as {self.host}: retire that one, or set hosts.name")
        if answer == b"ids":
            raise Refused("only the first host to join can bring its history: start this one with an empty state")

    async def _is_durable(self) -> bool:
        try:
            settings = await self.redis.config_get("append*")
        except redis.ResponseError:  # a hardened server hides CONFIG, and then its syncing is taken on trust
            return bool((await self.redis.info("persistence")).get("aof_enabled"))
        return (settings.get("appendonly"), settings.get("appendfsync")) == ("yes", "always")

    async def retire(self, host: str) -> bool:
        """False if no such host has joined."""
        counts = [CARDS + user for user in await self.users_with_cards()]
        return bool(await self._retire(args=[host, *counts]))

    async def is_retired(self, host: str) -> bool:
        """The last `poll` can be out of date: a new machine may have joined under the name, and taken a job."""
        return bool(await self.redis.sismember(RETIRED, host))

    async def draw_ids(self, number: int, last_seen: int) -> int:
        """Returns the first, or 0 if Redis has forgotten ids up to `last_seen`, and would give them out again."""
        return int(await self._draw(args=[self.host, number, last_seen]))

    async def poll(self) -> SharedState:
        pipeline = self.redis.pipeline(transaction=False).time().mget(LAST_ID, VERSION).smembers(RETIRED)
        pipeline.smembers(WANTED + self.host).smembers(TAKEN + self.host).xread({PAST_RUNS: self._last_run_stats})
        pipeline.hget(MEMBERS, self.host)
        (seconds, micros), (last_id, version), retired, wanted, taken, streams, token = await pipeline.execute()
        entries = streams[0][1] if streams else []
        self._last_run_stats = entries[-1][0] if entries else self._last_run_stats
        theirs = (fields.get(b"lesson") for _, fields in entries if fields.get(b"host") != self.host.encode())
        return SharedState(
            now=seconds + micros / 1e6,
            token=(token or b"").decode(),
            last_id=int(last_id or 0),
            version=int(version or 0),
            retired={host.decode() for host in retired},
            wanted=list(map(int, wanted)),
            taken=list(map(int, taken)),
            past_runs=[run_stats for text in theirs if (run_stats := if_readable(RunStats, text))],
        )

    async def queue(self) -> dict[int, int]:
        """Each waiting job's id, with how often it has been posted."""
        return {
            int(job): int(number)
            for job, number in (name.split(b"-") for name in await self.redis.lrange(_RQ.key, 0, -1))
        }

    async def forwarded_jobs(self, ids: Sequence[int]) -> list[ForwardedJob]:
        texts = await self.redis.hmget(FORWARDED_JOBS, ids) if ids else []
        return [forwarded for text in texts if (forwarded := if_readable(ForwardedJob, text))]

    async def post(self, forwarded: ForwardedJob, environment: bytes) -> None:
        job_id, route = forwarded.job.id, forwarded.route.number
        described = _RQ.create_job("gpuq.take_job", job_id=f"{job_id}-{route}", description=f"job {job_id}").to_dict()
        fields = [part for pair in described.items() for part in pair]
        await self._post(args=[self.host, job_id, route, forwarded.encode(), environment, *fields])

    async def claim_cards(self, user: str, cards: int, quota: int) -> int:
        """Returns the user's count on other hosts. If the quota allows it, `cards` becomes their count on this one."""
        return int(await self._claim(args=[self.host, user, cards, quota]))

    async def users_with_cards(self) -> list[str]:
        return [key.decode().removeprefix(CARDS) async for key in self.redis.scan_iter(f"{CARDS}*", count=1000)]

    async def take(self, forwarded: ForwardedJob) -> bool:
        return bool(await self._take(args=[self.host, forwarded.job.id, forwarded.route.number]))

    async def read_taken(self, job_id: int) -> tuple[ForwardedJob, bytes] | None:
        """The job and its environment. None unless this host has taken it, and has not yet confirmed that."""
        pipeline = self.redis.pipeline().sismember(TAKEN + self.host, job_id)
        ours, forwarded, environment = await pipeline.hget(FORWARDED_JOBS, job_id).hget(ENVIRONMENTS, job_id).execute()
        return (ForwardedJob.decode(forwarded), environment) if ours else None

    async def confirm_taken(self, job_id: int) -> None:
        """Tells Redis that this host has stored the job, so that the shared copy can go."""
        await self._confirm(args=[self.host, job_id])

    async def locate(self, ids: Sequence[int]) -> dict[int, tuple[str, bool]]:
        """The host that has each, or "any", and whether it was ever posted. Ids that nobody has drawn are left out."""
        places = await self.redis.hmget(PLACES, ids)
        located = {any_id: (place.decode(), True) for any_id, place in zip(ids, places, strict=True) if place}
        if unposted := [any_id for any_id in ids if any_id not in located]:
            pipeline = self.redis.pipeline(transaction=False).get(LAST_ID)
            for any_id in unposted:
                pipeline.zrevrangebyscore(ORIGINS, any_id, 0, start=0, num=1)
            last_id, *origins = await pipeline.execute()
            for any_id, origin in zip(unposted, origins, strict=True):
                if origin and any_id <= int(last_id or 0):
                    located[any_id] = origin[0].partition(b":")[2].decode(), False
        return located

    async def endings(self, ids: Sequence[int]) -> dict[int, Result]:
        texts = zip(ids, await self.redis.mget([f"{ENDING}{any_id}" for any_id in ids]), strict=True)
        return {any_id: ending.result for any_id, text in texts if (ending := if_readable(Ending, text))}

    async def request_endings(self, owners: Mapping[int, str]) -> None:
        pipeline = self.redis.pipeline()
        for any_id, host in owners.items():
            pipeline.sadd(WANTED + host, any_id)
        await pipeline.publish(WAKE_UP, self.host).execute()

    async def announce(self, results: Mapping[int, Result], past_runs: Sequence[RunStats]) -> None:
        pipeline = self.redis.pipeline()
        for any_id, result in results.items():
            pipeline.set(f"{ENDING}{any_id}", Ending(result=result).encode(), ex=ENDING_KEPT_S)
            pipeline.srem(WANTED + self.host, any_id)
        for run_stats in past_runs:
            pipeline.xadd(PAST_RUNS, {"host": self.host, "lesson": run_stats.encode()}, maxlen=KEPT_PAST_RUNS)
        # Run statistics can wait for the other hosts' next round.
        await (pipeline.publish(WAKE_UP, self.host) if results else pipeline).execute()

    async def exchange_heartbeats(self, own: Heartbeat, cards: Mapping[str, int]) -> dict[str, bytes]:
        """`cards` are the users' counts on this host that have changed. Returns the others' heartbeats."""
        pipeline = self.redis.pipeline().hset(HEARTBEATS, self.host, own.encode())
        for user, count in cards.items():
            pipeline.hset(CARDS + user, self.host, count)
        # The host's own subscriber takes this as a sign of life.
        *_, heartbeats = await pipeline.publish(RESPONSES + self.host, "").hgetall(HEARTBEATS).execute()
        return {name: text for host, text in heartbeats.items() if (name := host.decode()) != self.host}

    async def forget(self, ids: Sequence[int]) -> None:
        await self.redis.pipeline().hdel(PLACES, *ids).hdel(POST_COUNTS, *ids).execute()


def connect_shared(settings: Hosts) -> Redis:
    """Whoever can write to this Redis can run jobs as any user, so nothing less than TLS and a password will do."""
    try:
        address = urlsplit(settings.redis or "")
        if address.scheme != "rediss" or not address.hostname or address.password or address.query:
            raise Refused(
                "hosts.redis must use TLS, and hold no password or options: write it like rediss://HOST:6380."
            )
        pool = BlockingConnectionPool.from_url(
            address.geturl(),
            password=_password(settings),
            ssl_ca_certs=_authority(settings),
            ssl_cert_reqs="required",
            ssl_check_hostname=True,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            max_connections=CONNECTIONS,
            timeout=TIMEOUT_S,
        )
    except ValueError as error:
        raise Refused(f"hosts.redis is not an address ({error}): write it like rediss://HOST:6380.") from None
    return Redis.from_pool(pool)


def _password(settings: Hosts) -> str:
    if not settings.password_file:
        raise Refused("A shared Redis needs a password: put it in a file of root's, and set hosts.password_file.")
    path = Path(settings.password_file)
    try:
        status, password = path.stat(), path.read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        raise Refused(f"hosts.password_file cannot be read ({error}): correct its path.") from None
    if status.st_uid or stat.S_IMODE(status.st_mode) & 0o077 or not password:
        raise Refused(f"{path} must hold the password, and be root's alone: chown root and chmod 600 it.")
    return password


def _authority(settings: Hosts) -> str | None:
    if not settings.ca_file:
        return None
    try:
        ssl.create_default_context(cafile=settings.ca_file)
    except OSError, ValueError:
        way_out = "name the PEM file that the shared Redis's certificate is signed with"
        raise Refused(f"hosts.ca_file, {settings.ca_file}, holds no certificate that can be read: {way_out}.") from None
    return settings.ca_file
