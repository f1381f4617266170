"""RQ's part: each attempt is an RQ job, which waits in one queue and is moved to the one that workers read."""

import os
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
    def lmove(cls, connection: Redis, queue_key: str, timeout: int | None) -> Any:
        """BLMOVE needs Redis 6.2, and claims already cover a worker that dies with an id in hand."""
        return cls.lpop([queue_key], timeout, connection)


class Queues:
    def __init__(self, connection: Redis) -> None:
        host = os.uname().nodename
        self.waiting = AttemptQueue(f"waiting-{host}", connection, serializer=JSONSerializer)
        self.run = AttemptQueue(f"run-{host}", connection, serializer=JSONSerializer)

    def enqueue(self, attempt_id: str, pipeline: Pipeline) -> None:
        self._save(attempt_id, self.waiting, pipeline)
        self.waiting.push_job_id(attempt_id, pipeline)

    def dispatch(self, attempt_id: str, pipeline: Pipeline, *, was_waiting: bool = False) -> None:
        """Also safe for an attempt that was dispatched before and never claimed."""
        (self.waiting if was_waiting else self.run).remove(attempt_id, pipeline)
        self._save(attempt_id, self.run, pipeline)
        self.run.push_job_id(attempt_id, pipeline)

    def discard(self, attempt_id: str, pipeline: Pipeline, *, dispatched: bool) -> None:
        (self.run if dispatched else self.waiting).remove(attempt_id, pipeline)
        pipeline.delete(rq.job.Job.key_for(attempt_id))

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
