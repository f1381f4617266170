"""gpuq's own keys in Redis. Every call blocks, so the daemon makes them from a thread."""

import json
import logging
import math
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field
from redis import Redis
from redis.client import Pipeline

from gpuq.errors import Unavailable
from gpuq.models.base import FORMAT, Record
from gpuq.models.job import Job
from gpuq.models.request import Grid
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.estimator import RunStats
from gpuq.store.attempt_queue import ENVIRONMENTS, Queues
from gpuq.store.history import History, HistoryChanges

JOBS = "gpuq:jobs"  # id -> Job
SWEEPS = "gpuq:sweeps"  # id -> Sweep
GRIDS = "gpuq:grids"  # sweep id -> Grid
OPEN = "gpuq:open"  # ids of jobs that have not ended
OPEN_SWEEPS = "gpuq:open-sweeps"
ENDED = "gpuq:ended"  # job ids, scored by when they ended
ENDED_BYTES = "gpuq:ended-bytes"
ENDED_MEMBERS = "gpuq:ended-members"  # sweep id -> how many of its members are in the history
SWEEP_IDS = "gpuq:sweep-ids"  # scored by id, to find the sweep that a member belongs to
ENVIRONMENT_USE = "gpuq:environment-use"  # digests, scored by when a job last needed them
PAST_RUNS = "gpuq:lessons"
SAVED_STATE = "gpuq:bookmarks"
LAST_COMMIT = "gpuq:last-commit"

WHOLE_MACHINE = ""
KEPT_PAST_RUNS = 5000
RECENT_JOBS = 200
CHUNK = 500


log = logging.getLogger(__name__)


class SavedState(Record):
    """The daemon's small state."""

    format: int = FORMAT
    last_id: int = 0
    latest: dict[int, int] = Field(default_factory=dict)  # each user's last submit, by uid
    drains: dict[str, str] = Field(default_factory=dict)  # reasons by GPU UUID, or under WHOLE_MACHINE
    gpu_numbers: dict[str, int] = Field(default_factory=dict)  # by GPU UUID
    boot_id: str = ""  # under which those numbers were given
    recent_use: dict[str, float] = Field(default_factory=dict)
    recent_use_at: float = 0


@dataclass
class Changes:
    """What one transaction writes."""

    jobs: dict[int, tuple[Job | None, Job]] = field(default_factory=dict)  # as stored, and as it is now
    sweeps: dict[int, Sweep] = field(default_factory=dict)
    grids: dict[int, Grid] = field(default_factory=dict)
    environments: dict[str, bytes] = field(default_factory=dict)
    past_runs: list[RunStats] = field(default_factory=list)
    saved_state: SavedState | None = None
    offers_to_repeat: list[str] = field(default_factory=list)
    gone_workers: list[str] = field(default_factory=list)
    history: HistoryChanges = field(default_factory=HistoryChanges)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class Saved:
    saved_state: SavedState
    jobs: list[Job]
    sweeps: list[tuple[Sweep, Grid]]
    recent: list[Job]  # oldest first
    recent_sweeps: list[Sweep]
    past_runs: list[RunStats]
    workers: list[str]


class Store:
    def __init__(self, connection: Redis) -> None:
        self._redis: Any = connection  # redis-py types each reply as possibly awaitable
        self._queues = Queues(connection)
        self.history = History(connection)

    def load(self) -> Saved:
        saved_state = SavedState.decode(self._redis.get(SAVED_STATE) or "{}")
        if saved_state.format > FORMAT:
            raise Unavailable("This state was written by a newer gpuq: upgrade gpuq to open it.")
        sweep_ids = sorted(map(int, self._redis.smembers(OPEN_SWEEPS)))
        sweeps = [
            (sweep, grid)
            for sweep in self._fetch(SWEEPS, Sweep, sweep_ids)
            for grid in self._fetch(GRIDS, Grid, [sweep.id])
        ]
        recent = self.jobs(self._redis.zrange(ENDED, -RECENT_JOBS, -1))
        ended_sweeps = {job.sweep for job in recent if job.sweep} - set(sweep_ids)
        return Saved(
            saved_state=saved_state,
            jobs=self.jobs(sorted(map(int, self._redis.smembers(OPEN)))),
            sweeps=sweeps,
            recent=recent,
            recent_sweeps=list(self._fetch(SWEEPS, Sweep, sorted(ended_sweeps))),
            past_runs=[RunStats.decode(text) for text in self._redis.lrange(PAST_RUNS, 0, -1)],
            workers=self._queues.worker_names(),
        )

    def jobs(self, ids: Sequence[int]) -> list[Job]:
        return list(self._fetch(JOBS, Job, ids))

    def states(self, ids: Sequence[int]) -> dict[int, State]:
        return {job.id: job.state for job in self._fetch(JOBS, Job, ids)}

    def failed(self, ids: Sequence[int]) -> list[int]:
        """Decoding takes most of the time, so only records that hold the word are decoded."""
        texts = self._redis.hmget(JOBS, list(ids))
        suspects = [job_id for job_id, text in zip(ids, texts, strict=True) if text and b'"failed"' in text]
        return [job_id for job_id, state in self.states(suspects).items() if state is State.FAILED]

    def sweep_around(self, any_id: int) -> tuple[Sweep, Grid] | None:
        """The sweep with this id, or with a member that has it."""
        nearest = self._redis.zrevrangebyscore(SWEEP_IDS, any_id, 0, start=0, num=1)
        for sweep in self._fetch(SWEEPS, Sweep, nearest):
            if any_id <= sweep.id + sweep.size:
                return sweep, next(self._fetch(GRIDS, Grid, nearest))
        return None

    def environment(self, digest: str) -> dict[str, str] | None:
        text = self._redis.hget(ENVIRONMENTS, digest)
        return json.loads(text) if text else None

    def _fetch[Stored: Record](self, key: str, kind: type[Stored], ids: Sequence[int]) -> Iterator[Stored]:
        for start in range(0, len(ids), CHUNK):
            chunk = list(ids[start : start + CHUNK])
            for any_id, text in zip(chunk, self._redis.hmget(key, chunk), strict=True):
                try:
                    if text:
                        yield kind.decode(text)
                except ValueError as error:  # one bad record must not keep the daemon from starting
                    log.error("Record %d of %s cannot be read, and is left as it is: %s", int(any_id), key, error)

    def has_committed(self, changes: Changes) -> bool:
        """A transaction whose answer never came may have been applied all the same."""
        return bool(self._redis.get(LAST_COMMIT) == changes.token.encode())

    def commit(self, changes: Changes) -> None:
        with self._redis.pipeline() as pipeline:
            for digest, text in changes.environments.items():
                pipeline.hset(ENVIRONMENTS, digest, text)
            for stored, job in changes.jobs.values():
                self._write_job(stored, job, pipeline)
            for sweep in changes.sweeps.values():
                pipeline.hset(SWEEPS, sweep.id, sweep.encode()).zadd(SWEEP_IDS, {sweep.id: sweep.id})
                (pipeline.srem if sweep.ended_at else pipeline.sadd)(OPEN_SWEEPS, sweep.id)
            for sweep_id, grid in changes.grids.items():
                pipeline.hset(GRIDS, sweep_id, grid.encode())
            if changes.past_runs:
                pipeline.rpush(PAST_RUNS, *(run_stats.encode() for run_stats in changes.past_runs))
                pipeline.ltrim(PAST_RUNS, -KEPT_PAST_RUNS, -1)
            if changes.saved_state:
                pipeline.set(SAVED_STATE, changes.saved_state.encode())
            for attempt_id in changes.offers_to_repeat:
                self._queues.dispatch(attempt_id, pipeline)
            for name in changes.gone_workers:
                self._queues.forget_worker(name, pipeline)
            self._queues.finish(pipeline)
            changes.history.write(pipeline)
            pipeline.set(LAST_COMMIT, changes.token).execute()

    def _write_job(self, stored: Job | None, job: Job, pipeline: Pipeline) -> None:
        """The record, and the RQ job in the queue that the record implies."""
        key, text = str(job.id), job.encode()
        pipeline.hset(JOBS, key, text)
        if job.ended_at:
            pipeline.srem(OPEN, key)
            pipeline.zadd(ENDED, {key: job.ended_at})
            pipeline.incrby(ENDED_BYTES, len(text))
            if job.sweep:
                pipeline.hincrby(ENDED_MEMBERS, str(job.sweep))
            pipeline.zadd(ENVIRONMENT_USE, {job.environment: job.ended_at})
        elif not stored:
            pipeline.sadd(OPEN, key)
        if job.holder:  # no worker runs it
            return
        same_attempt = stored is not None and not job.ended_at and stored.attempt_id == job.attempt_id
        if stored and not stored.ended_at and not same_attempt:
            self._queues.discard(stored.attempt_id, pipeline, dispatched=stored.state is State.RUNNING)
        if job.state.waiting and not same_attempt:
            self._queues.enqueue(job.attempt_id, pipeline)
        if job.state is State.RUNNING and not (same_attempt and stored and stored.state is State.RUNNING):
            self._queues.dispatch(job.attempt_id, pipeline, was_waiting=same_attempt)

    def prune(self, before: float, keep: int, keep_bytes: int) -> list[Job]:
        """Removes one chunk of the oldest jobs past any limit. An open sweep keeps its members."""
        ended = self._redis.zcard(ENDED)
        excess = max(self._redis.zcount(ENDED, 0, before), ended - keep)
        if (size := int(self._redis.get(ENDED_BYTES) or 0)) > keep_bytes:
            excess = max(excess, math.ceil(ended * (1 - keep_bytes / size) / 10))  # in steps, as sizes differ
        if not (ids := self._oldest_outside_open_sweeps(excess)):
            return []
        jobs = self.jobs(ids)
        with self._redis.pipeline(transaction=False) as pipeline:
            for job_id in ids:
                pipeline.hstrlen(JOBS, job_id)
            freed = sum(pipeline.execute())
        with self._redis.pipeline() as pipeline:
            pipeline.hdel(JOBS, *ids).zrem(ENDED, *ids).decrby(ENDED_BYTES, freed if len(ids) < ended else size)
            for sweep_id, members in Counter(job.sweep for job in jobs if job.sweep).items():
                if int(self._redis.hget(ENDED_MEMBERS, sweep_id) or 0) > members:
                    pipeline.hincrby(ENDED_MEMBERS, sweep_id, -members)
                else:
                    pipeline.hdel(ENDED_MEMBERS, sweep_id).hdel(SWEEPS, sweep_id).hdel(GRIDS, sweep_id)
                    pipeline.zrem(SWEEP_IDS, sweep_id)
            pipeline.execute()
        return jobs

    def _oldest_outside_open_sweeps(self, among: int) -> list[int]:
        if among <= 0:
            return []
        kept = [sweep.member_ids for sweep in self._fetch(SWEEPS, Sweep, list(self._redis.smembers(OPEN_SWEEPS)))]
        for start in range(0, among, 10 * CHUNK):
            oldest = map(int, self._redis.zrange(ENDED, start, min(start + 10 * CHUNK, among) - 1))
            if ids := [job_id for job_id in oldest if not any(job_id in members for members in kept)]:
                return ids[:CHUNK]
        return []

    def erase_environments(self, before: float, needed: Collection[str]) -> None:
        stale = [digest.decode() for digest in self._redis.zrangebyscore(ENVIRONMENT_USE, 0, before)]
        if not (stale := [digest for digest in stale if digest not in needed]):
            return
        self._redis.hdel(ENVIRONMENTS, *stale)
        # The append-only file holds them until a rewrite that began after this. If none can begin now,
        # they stay listed, and the next round tries again.
        if not self._redis.info("persistence")["aof_rewrite_in_progress"]:
            self._redis.bgrewriteaof()
            self._redis.zrem(ENVIRONMENT_USE, *stale)
