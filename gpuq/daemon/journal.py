"""Writes changes to Redis from a background thread, so that a stalled Redis does not stall the daemon."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from redis import RedisError

from gpuq.errors import Unavailable
from gpuq.models.job import Job
from gpuq.store.records import Changes, Store
from gpuq.store.server import RedisServer

# A commit that has taken this long is reported as a problem.
SLOW_COMMIT_S = 3
TIMEOUT_S = 20
CLEAN_UP_RQ_EVERY_S = 10

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, store: Store, server: RedisServer, on_restart: Callable[[str | None], None]) -> None:
        """`on_restart` is called when Redis is back, with the report of a repair if it needed one."""
        self.store, self.server = store, server
        self._on_restart = on_restart
        self._pending, self._writing = Changes(), Changes()
        self._after_pending: list[Callable[[], None]] = []
        self._after_writing: list[Callable[[], None]] = []
        self._dirty = asyncio.Event()
        self._writing_since: float | None = None
        # A copy of the environments that this daemon has stored and that jobs still need, in case Redis loses them.
        self.environments: dict[str, bytes] = {}
        self._failure: str | None = None
        self._writer, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        self._clean_up: Future[None] = Future()  # the latest
        self._cleaned_up_at = time.monotonic()

    @property
    def changes(self) -> Changes:
        """All that is added to this before the next `await` goes into one transaction."""
        self._dirty.set()
        return self._pending

    @property
    def problem(self) -> str | None:
        if self._writing_since and time.monotonic() - self._writing_since > SLOW_COMMIT_S:
            return self._failure or "Redis does not answer"
        return None

    def unsaved(self, job_id: int) -> Job | None:
        change = self._pending.jobs.get(job_id) or self._writing.jobs.get(job_id)
        return change[1] if change else None

    def after_commit(self, callback: Callable[[], None]) -> None:
        if self._dirty.is_set():
            self._after_pending.append(callback)
        elif self._writing_since:
            self._after_writing.append(callback)
        else:
            callback()

    async def synced(self, timeout_s: float = TIMEOUT_S) -> bool:
        """Whether every change so far has reached the disk in time."""
        done = asyncio.Event()
        self.after_commit(done.set)
        try:
            async with asyncio.timeout(timeout_s):
                return await done.wait()
        except TimeoutError:
            return False

    def check(self) -> None:
        """Called every second, to restart a Redis that has died and to clean up RQ's registries."""
        if self._writing_since:
            return
        if not self.server.running:
            self._dirty.set()  # the commit will fail, and then restart Redis
        elif time.monotonic() - self._cleaned_up_at > CLEAN_UP_RQ_EVERY_S and not self._clean_up.running():
            # The writer's thread keeps it apart from commits. If Redis fails meanwhile, the next commit reports that.
            self._clean_up = self._writer.submit(self.store.clean_up_rq)
            self._cleaned_up_at = time.monotonic()

    async def read[Result](self, query: Callable[[Store], Result]) -> Result:
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.wrap_future(self._readers.submit(query, self.store))
        except RedisError, TimeoutError:
            raise Unavailable("The history cannot be read while Redis does not answer: try again soon.") from None

    async def between_commits[Result](self, task: Callable[[Store], Result]) -> Result:
        return await asyncio.wrap_future(self._writer.submit(task, self.store))

    async def run(self) -> None:
        while True:
            await self._dirty.wait()
            self._dirty.clear()
            self._writing, self._pending = self._pending, Changes()
            self._after_writing, self._after_pending = self._after_pending, []
            self._writing_since = time.monotonic()
            self.environments |= self._writing.environments
            try:
                await self.between_commits(lambda store: store.commit(self._writing))
            except RedisError as error:
                log.warning("Redis failed: %s", error)
                await self._commit_again()
            self._writing, self._writing_since, self._failure = Changes(), None, None
            for callback in self._after_writing:
                asyncio.get_running_loop().call_soon(callback)

    async def _commit_again(self) -> None:
        repairs: list[str] = []

        def restart_and_commit(store: Store) -> None:
            if report := self.server.ensure():
                repairs.append(report)
            if not store.has_committed(self._writing):
                store.commit(self._writing)

        while True:
            try:
                await self.between_commits(restart_and_commit)
                break
            except (RedisError, Unavailable, OSError) as error:
                self._failure = f"Redis cannot store anything ({str(error).removesuffix('.')})"
                await asyncio.sleep(1)
        self._on_restart(repairs[0] if repairs else None)
