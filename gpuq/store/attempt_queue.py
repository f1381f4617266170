"""RQ's part: each attempt is an RQ job, which waits in one queue and is moved to the one that workers read."""

import os
from collections.abc import Iterable
from typing import Any

import rq
from redis import Redis
from redis.backoff import NoBackoff
from redis.client import Pipeline
from redis.retry import Retry
from rq.serializers import JSONSerializer
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

from gpuq.home import Home

ENVIRONMENTS = "gpuq:environments"
SOCKET_NAME = "redis.sock"
# Taking an id off a list walks the list. Ids lie roughly in order, so a few are each sought from the nearer end,
# and many are taken in one pass.
_REMOVE = """
if #ARGV <= 50 then
    local function number(id) return tonumber(string.match(id or '', '^%d+')) or 0 end
    local middle = (number(redis.call('LINDEX', KEYS[1], 0)) + number(redis.call('LINDEX', KEYS[1], -1))) / 2
    for _, id in ipairs(ARGV) do redis.call('LREM', KEYS[1], number(id) > middle and -1 or 1, id) end
    return
end
local gone, kept = {}, {}
for _, id in ipairs(ARGV) do gone[id] = true end
for _, id in ipairs(redis.call('LRANGE', KEYS[1], 0, -1)) do
    if not gone[id] then kept[#kept + 1] = id end
end
redis.call('DEL', KEYS[1])
for first = 1, #kept, 1000 do redis.call('RPUSH', KEYS[1], unpack(kept, first, math.min(first + 999, #kept))) end
"""


def connect(home: Home) -> Redis:
    """With no timeout and no resending: a command that timed out may have been applied all the same."""
    # The descriptor stays open for reconnections, and keeps the path within a socket's limit.
    folder = os.open(home.redis, os.O_PATH | os.O_DIRECTORY)
    return Redis(
        unix_socket_path=f"/proc/self/fd/{folder}/{SOCKET_NAME}",
        socket_timeout=None,
        retry=Retry(NoBackoff(), 0),
    )


class AttemptQueue(rq.Queue):
    @classmethod
    def dequeue_any(
        cls, queues: Iterable[rq.Queue], timeout: int | None, connection: Redis, *_: Any, **__: Any
    ) -> tuple[rq.job.Job, rq.Queue]:
        """The job comes with its id alone, which is all that a worker uses.

        RQ's own fetches the rest, and pops with BLMOVE. That needs Redis 6.2, and claims already cover a worker that
        dies with an id in hand.
        """
        (queue,) = queues
        _key, attempt_id = cls.lpop([queue.key], timeout, connection)
        return rq.job.Job(attempt_id.decode(), connection, serializer=JSONSerializer), queue


class Queues:
    def __init__(self, connection: Redis) -> None:
        # Not named after the host, which can be renamed under a running daemon.
        self.waiting = AttemptQueue("waiting", connection, serializer=JSONSerializer)
        self.run = AttemptQueue("run", connection, serializer=JSONSerializer)
        self._left_waiting: list[str] = []

    def enqueue(self, attempt_id: str, pipeline: Pipeline) -> None:
        self._save(attempt_id, self.waiting, pipeline)
        self.waiting.push_job_id(attempt_id, pipeline)

    def dispatch(self, attempt_id: str, pipeline: Pipeline, *, was_waiting: bool = False) -> None:
        """Also safe for an attempt that was dispatched before and never claimed."""
        if was_waiting:
            self._left_waiting.append(attempt_id)
        else:
            self.run.remove(attempt_id, pipeline)
        self._save(attempt_id, self.run, pipeline)
        self.run.push_job_id(attempt_id, pipeline)

    def discard(self, attempt_id: str, pipeline: Pipeline, *, dispatched: bool) -> None:
        if dispatched:
            self.run.remove(attempt_id, pipeline)
        else:
            self._left_waiting.append(attempt_id)
        pipeline.delete(rq.job.Job.key_for(attempt_id))

    def finish(self, pipeline: Pipeline) -> None:
        """Ends each transaction."""
        left, self._left_waiting = self._left_waiting, []
        if left:
            pipeline.eval(_REMOVE, 1, self.waiting.key, *left)

    def _save(self, attempt_id: str, queue: AttemptQueue, pipeline: Pipeline) -> None:
        # The function's name is for people who run `rq info`; workers never look it up.
        queue.create_job("gpuq.run_attempt", job_id=attempt_id, description=attempt_id, timeout=-1).save(pipeline)
        pipeline.sadd(queue.redis_queues_keys, queue.key)

    def worker_names(self) -> list[str]:
        prefix = rq.Worker.redis_worker_namespace_prefix
        return [key.removeprefix(prefix) for key in rq.Worker.all_keys(queue=self.run)]

    def forget_worker(self, name: str, pipeline: Pipeline) -> None:
        key = rq.Worker.redis_worker_namespace_prefix + name
        pipeline.srem(REDIS_WORKER_KEYS, key)
        pipeline.srem(WORKERS_BY_QUEUE_KEY % self.run.name, key)
        pipeline.delete(key)
