"""The RQ worker. It runs RQ's own loop, and replaces the parts that are unsafe or slow for gpuq's jobs."""

import json
import logging
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, override

import rq
from redis import RedisError
from redis.client import Pipeline
from rq.exceptions import DequeueTimeout
from rq.job import JobStatus
from rq.serializers import JSONSerializer
from rq.worker import BaseWorker, WorkerStatus

from gpuq.execution.attempt_files import AttemptFiles
from gpuq.execution.runner import run_attempt
from gpuq.execution.supervisor import SIGNALS
from gpuq.home import Home
from gpuq.host.processes import ProcessId, collect_orphans
from gpuq.store.attempt_queue import WORKER_PROCESS, AttemptQueue, RunQueue, connect, read_environment
from gpuq.worker.link import BUSY, IDLE, WAKE, Link

# A worker's key must outlast any job. The daemon removes the keys of workers that have died.
WORKER_TTL_S = 10 * 365 * 86400
IDLE_AFTER_S = 1


@contextmanager
def _executing_meanwhile(pipeline: Pipeline) -> Iterator[None]:
    """Sends the commands now and reads the replies after the block, so the block waits for no sync to disk."""
    commands = [("MULTI",), *(arguments for arguments, _ in pipeline.command_stack), ("EXEC",)]
    connection: Any = pipeline.connection_pool.get_connection()
    connection.send_packed_command(connection.pack_commands(commands))
    yield
    for _ in commands:
        connection.read_response()
    pipeline.connection_pool.release(connection)


class AttemptWorker(BaseWorker):
    queue_class = AttemptQueue
    # RQ's maintenance calls the callbacks and webhooks of any job that it takes for abandoned.
    should_run_maintenance_tasks = False

    def __init__(self, home: Home, name: str, link: Link) -> None:
        connection = connect(home)
        self._run_queue = RunQueue(connection)
        super().__init__(
            self._run_queue.queue,
            name,
            connection=connection,
            serializer=JSONSerializer,
            worker_ttl=WORKER_TTL_S,
            log_job_description=False,
        )
        self._files = AttemptFiles(home.attempts)
        self._link = link
        self._last_environment: dict[str, Mapping[str, str]] = {}  # by digest, since a sweep's jobs share one

    @override
    def execute_job(self, job: rq.job.Job, queue: rq.Queue) -> None:
        """Runs the attempt with the job's id, and never a function, callback or webhook that the job names."""
        if job.get_status(refresh=False) != JobStatus.QUEUED or not (launch := self._files.read_launch(job.id)):
            return
        # The worker waits for Redis only before it claims the attempt, so a stalled Redis cannot hold up a running job.
        environment = self._environment(launch.job.environment)
        pipeline = self.connection.pipeline()
        job.prepare_for_execution(self.name, pipeline)
        self._run_queue.mark_executing(job.id, pipeline)
        self.set_state(WorkerStatus.BUSY, pipeline)
        with _executing_meanwhile(pipeline):
            signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            self._link.tell(BUSY)
            can_take_another = run_attempt(self._files, launch, environment, lambda: self._link.tell(WAKE))
            if not can_take_another:
                os._exit(0)
            self._link.tell(IDLE)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    @override
    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[rq.job.Job, rq.Queue] | None:
        """RQ first lists the worker as idle, which Redis would sync to disk between any two short jobs."""
        if self.get_state() == WorkerStatus.BUSY:
            with suppress(DequeueTimeout):
                return AttemptQueue.dequeue_any(
                    [self._run_queue.queue], IDLE_AFTER_S, self.connection, serializer=JSONSerializer
                )
        return super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)

    def _environment(self, digest: str) -> Mapping[str, str] | None:
        if digest not in self._last_environment:
            stored = read_environment(self.connection, digest)
            self._last_environment = {} if stored is None else {digest: stored}
        return self._last_environment.get(digest)

    @override
    def serialize(self) -> dict[str, Any]:
        """Adds what the daemon needs to tell whether this worker is alive. A pid alone can be reused."""
        return super().serialize() | {WORKER_PROCESS: json.dumps(ProcessId.own())}

    @override
    def heartbeat(self, timeout: int | None = None, pipeline: Any = None) -> None:
        """Does nothing. RQ would send four for each job, and Redis would sync each to disk."""

    @override
    def subscribe(self) -> None:
        """Does nothing. RQ would start a thread to listen for commands, and forking with threads is unsafe."""


def _is_not_redis_failure(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], RedisError))


def serve(home: Home, name: str, connection: socket.socket) -> None:
    """Takes jobs until the daemon closes the link or Redis fails."""
    os.setsid()
    collect_orphans(True)
    signal.signal(signal.SIGUSR1, lambda *_: None)  # the daemon may signal about a job that has just ended
    link = Link(connection)
    # The daemon reports a failure of Redis, and starts new workers when it is back.
    logging.getLogger("rq.worker").addFilter(_is_not_redis_failure)
    with suppress(RedisError):
        if not link.closed:
            AttemptWorker(home, name, link).work(logging_level="ERROR")
