"""RQ's queue. Each attempt that the scheduler starts is one RQ job, whose id is the attempt's.

The daemon enqueues the job, and the worker that takes it marks it as executing. The daemon then marks it as finished
or failed in the transaction that stores the outcome, so the two agree even if the worker was killed or Redis was down.
"""

import json
import os
import time
from typing import Any

import rq
from redis import Redis
from redis.backoff import NoBackoff
from redis.client import Pipeline
from redis.retry import Retry
from rq.executions import Execution
from rq.job import JobStatus
from rq.serializers import JSONSerializer
from rq.utils import now, utcformat
from rq.worker_registration import REDIS_WORKER_KEYS, WORKERS_BY_QUEUE_KEY

from gpuq.home import Home
from gpuq.host.processes import ProcessId
from gpuq.models.states import State

SOCKET_NAME = "redis.sock"
ENVIRONMENTS = "gpuq:environments"  # digest -> the variables, as JSON
# A field that each worker adds to its RQ hash: its ProcessId, as JSON.
WORKER_PROCESS = "gpuq_process"
# How long RQ lists an ended attempt. gpuq's own history does not depend on it.
KEEP_ENDED_S = 3600

_WORKER_PREFIX = rq.Worker.redis_worker_namespace_prefix
_STATUSES = {State.SUCCEEDED: JobStatus.FINISHED, State.CANCELLED: JobStatus.STOPPED}
# Adds one to a counter of the worker that took the job. A script saves reading the name before the transaction.
_COUNT_FOR_WORKER = f"""
local worker = '{_WORKER_PREFIX}' .. (redis.call('HGET', KEYS[1], 'worker_name') or '')
if redis.call('EXISTS', worker) == 1 then redis.call('HINCRBY', worker, ARGV[1], 1) end
"""


def connect(home: Home) -> Redis:
    """The connection never times out or resends, since a command that timed out may still have been applied."""
    # Going through a descriptor keeps the path short enough for a socket. It stays open for reconnections.
    folder = os.open(home.redis, os.O_PATH | os.O_DIRECTORY)
    return Redis(
        unix_socket_path=f"/proc/self/fd/{folder}/{SOCKET_NAME}",
        socket_timeout=None,
        retry=Retry(NoBackoff(), 0),
        driver_info=None,  # looking up redis-py's version would load the email package in each worker
    )


def read_environment(connection: Redis, digest: str) -> dict[str, str] | None:
    text: Any = connection.hget(ENVIRONMENTS, digest)
    return json.loads(text) if text else None


class AttemptQueue(rq.Queue):
    @classmethod
    def lmove(cls, connection: Redis, queue_key: str, timeout: int | None) -> Any:
        """Pops with BLPOP, since BLMOVE needs Redis 6.2.

        RQ uses BLMOVE to keep track of a job whose worker dies as it takes it. The daemon enqueues such a job again.
        """
        return cls.lpop([queue_key], timeout, connection)


class RunQueue:
    """The queue that workers read, with its registries of jobs and workers."""

    def __init__(self, connection: Redis) -> None:
        self._redis: Any = connection
        # The name leaves out the host's, which can change under a running daemon.
        self.queue = AttemptQueue("run", connection, serializer=JSONSerializer)
        self._started = self.queue.started_job_registry
        self._finished = self.queue.finished_job_registry
        self._failed = self.queue.failed_job_registry

    def enqueue(self, attempt_id: str, pipeline: Pipeline) -> None:
        # RQ requires a function's name, but workers never look it up. A timeout of -1 means none.
        self.queue.enqueue_call(
            "gpuq.run_attempt", job_id=attempt_id, description=attempt_id, timeout=-1, pipeline=pipeline
        )

    def enqueue_again(self, attempt_id: str, pipeline: Pipeline) -> None:
        self._withdraw(attempt_id, pipeline)
        pipeline.delete(rq.job.Job.key_for(attempt_id))
        pipeline.zrem(self._failed.key, attempt_id)
        self.enqueue(attempt_id, pipeline)

    def mark_executing(self, attempt_id: str, pipeline: Pipeline) -> None:
        # The entry never expires, so RQ's clean-up never takes a long job for an abandoned one.
        self._started.add_execution(self._execution(attempt_id), pipeline, ttl=-1)

    def mark_ended(self, attempt_id: str, state: State, pipeline: Pipeline) -> None:
        """A cancelled attempt is "stopped", which RQ lists among the failed."""
        key, succeeded = rq.job.Job.key_for(attempt_id), state is State.SUCCEEDED
        self._withdraw(attempt_id, pipeline)
        pipeline.hset(key, mapping={"status": _STATUSES.get(state, JobStatus.FAILED), "ended_at": utcformat(now())})
        pipeline.expire(key, KEEP_ENDED_S)
        # The registries' own `add` would overwrite the fields that the worker wrote.
        pipeline.zadd((self._finished if succeeded else self._failed).key, {attempt_id: time.time() + KEEP_ENDED_S})
        pipeline.eval(_COUNT_FOR_WORKER, 1, key, "successful_job_count" if succeeded else "failed_job_count")

    def _withdraw(self, attempt_id: str, pipeline: Pipeline) -> None:
        self.queue.remove(attempt_id, pipeline)
        self._started.remove_execution(self._execution(attempt_id), pipeline=pipeline)

    def _execution(self, attempt_id: str) -> Execution:
        """An attempt is launched at most once, so its execution has a fixed id that nobody has to look up."""
        return Execution("1", attempt_id, self._redis)

    def executing(self) -> list[str]:
        ids: list[str] = self._started.get_job_ids(cleanup=False)
        return ids

    def forget_old_attempts(self) -> None:
        self._finished.cleanup()
        self._failed.cleanup()

    def forget_attempts_after(self, moment: float) -> None:
        """Removes the ended attempts that would not expire until after that moment."""
        for registry in (self._finished, self._failed):
            if ids := self._redis.zrangebyscore(registry.key, moment, "+inf"):
                self._redis.delete(*(rq.job.Job.key_for(each.decode()) for each in ids))
                self._redis.zrem(registry.key, *ids)

    def dead_workers(self) -> list[str]:
        """Workers send no heartbeats, so the process table says which of the registered ones have died."""
        keys = rq.Worker.all_keys(queue=self.queue)
        with self._redis.pipeline(transaction=False) as pipeline:
            for key in keys:
                pipeline.hget(key, WORKER_PROCESS)
            processes = pipeline.execute()
        return [
            key.removeprefix(_WORKER_PREFIX)
            for key, process in zip(keys, processes, strict=True)
            if not (process and ProcessId(*json.loads(process)).alive)
        ]

    def forget_worker(self, name: str, pipeline: Pipeline) -> None:
        key = _WORKER_PREFIX + name
        pipeline.srem(REDIS_WORKER_KEYS, key)
        pipeline.srem(WORKERS_BY_QUEUE_KEY % self.queue.name, key)
        pipeline.delete(key)

    def upgrade(self, running: list[str]) -> None:
        """Format-1 state can hold a second queue that nothing reads, and running attempts in no registry."""
        waiting = rq.Queue("waiting", self._redis, serializer=JSONSerializer)
        if self._redis.sismember(waiting.redis_queues_keys, waiting.key):
            with self._redis.pipeline() as pipeline:
                for attempt_id in running:
                    self.mark_executing(attempt_id, pipeline)
                pipeline.execute()
            waiting.delete()
