"""RQ's worker, cut down to what is safe for a job that runs for weeks."""

import json
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import rq
from redis import RedisError
from rq.exceptions import StopRequested
from rq.serializers import JSONSerializer

from gpuq.execution.attempt_files import AttemptFiles
from gpuq.execution.runner import run_attempt
from gpuq.execution.supervisor import SIGNALS
from gpuq.home import Home
from gpuq.host.processes import collect_orphans
from gpuq.store.attempt_queue import ENVIRONMENTS, AttemptQueue, Queues, connect
from gpuq.worker.link import BUSY, IDLE, NEWS, Link


@contextmanager
def _retiring_without_redis() -> Iterator[None]:
    """The daemon starts new workers when Redis is back."""
    try:
        yield
    except RedisError:
        raise StopRequested from None


class AttemptWorker(rq.SimpleWorker):
    """It uses an RQ job's id alone: no function, callback or webhook that the job names is ever run.

    Jobs enter no registry and workers never expire, so RQ's clean-up cannot fail a live job. The daemon
    judges life by the process table, and removes the keys of what has ended.
    """

    queue_class = AttemptQueue

    def __init__(self, home: Home, name: str, link: Link) -> None:
        connection = connect(home)
        super().__init__(
            Queues(connection).run, name, connection=connection, serializer=JSONSerializer, log_job_description=False
        )
        self._files = AttemptFiles(home.attempts)
        self._link = link
        self._last_environment: dict[str, Mapping[str, str]] = {}  # by digest; a sweep's jobs share one

    def dequeue_job_and_maintain_ttl(self, timeout: int | None, max_idle_time: int | None = None) -> Any:
        with _retiring_without_redis():
            return super().dequeue_job_and_maintain_ttl(timeout, max_idle_time)

    def execute_job(self, job: rq.job.Job, queue: rq.Queue) -> None:
        if not (launch := self._files.read_launch(job.id)):
            return
        # All that is needed from Redis comes before the claim, so that no stall can hold up a job.
        environment = self._environment(launch.job.environment)
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        self._link.tell(BUSY)
        in_good_order = run_attempt(self._files, launch, environment, lambda: self._link.tell(NEWS))
        if not in_good_order:
            os._exit(0)
        self._link.tell(IDLE)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def _environment(self, digest: str) -> Mapping[str, str] | None:
        if digest not in self._last_environment:
            with _retiring_without_redis():
                stored: Any = self.connection.hget(ENVIRONMENTS, digest)
            self._last_environment = {digest: json.loads(stored)} if stored else {}
        return self._last_environment.get(digest)

    def register_birth(self) -> None:
        super().register_birth()  # type: ignore[no-untyped-call]
        self.connection.persist(self.key)

    def heartbeat(self, timeout: int | None = None, pipeline: Any = None) -> None:
        """Each would cost a synced write, and put an expiry back on the worker's key."""

    def set_state(self, state: str, pipeline: Any = None) -> None:
        """Each would put a synced write before a job's start. The daemon hears of it through the link."""

    def run_maintenance_tasks(self) -> None:
        """There are no registries to clean."""

    def check_for_suspension(self, burst: bool) -> None:
        """`gpuq drain` is the way to pause."""

    def subscribe(self) -> None:
        """RQ's commands need a second thread, which would make forking unsafe."""

    def _install_signal_handlers(self) -> None:
        """SIGTERM ends an idle worker, and is blocked by a busy one."""


def serve(home: Home, name: str, connection: socket.socket) -> None:
    os.setsid()
    collect_orphans(True)
    signal.signal(signal.SIGUSR1, lambda *_: None)  # a late word about a job that has ended
    link = Link(connection)
    with suppress(StopRequested), _retiring_without_redis():
        if not link.closed:
            AttemptWorker(home, name, link).work(logging_level="ERROR")
