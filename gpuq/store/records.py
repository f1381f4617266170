"""gpuq's own keys in Redis. Every call blocks, so the daemon makes them from a thread."""

import logging
import math
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field
from redis import Redis
from redis.client import Pipeline

from gpuq.errors import Unavailable
from gpuq.models.base import Record
from gpuq.models.bookings import BookingRecord
from gpuq.models.job import Job
from gpuq.models.packed import PackedJob
from gpuq.models.request import Grid
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.estimator import RunStats
from gpuq.store.accounting import History, HistoryChanges
from gpuq.store.alike import AlikeDecoder
from gpuq.store.attempt_queue import ENVIRONMENTS, RunQueue, read_environment
from gpuq.store.search_index import SearchIndex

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
PAST_RUNS = "gpuq:lessons"  # a list of RunStats
SAVED_STATE = "gpuq:bookmarks"  # SavedState
LAST_COMMIT = "gpuq:last-commit"  # the token of the last transaction

WHOLE_MACHINE = ""
KEPT_PAST_RUNS = 5000
RECENT_JOBS = 200
CHUNK = 500
# A date that is further than this from the steady clock's time was read from a wrong clock.
MISDATED_S = 86400

# Format 1 opens as it is. Its own gpuq must refuse format 2, in which it would skip preempted jobs and ignore --begin.
STATE_FORMAT = 2

log = logging.getLogger(__name__)


class SavedState(Record):
    """What the daemon stores besides jobs and history."""

    format: int = STATE_FORMAT
    last_id: int = 0
    latest: dict[int, int] = Field(default_factory=dict)  # each user's last submit, by uid
    drains: dict[str, str] = Field(default_factory=dict)  # reasons by GPU UUID, or under WHOLE_MACHINE
    bookings: tuple[BookingRecord, ...] = ()
    last_booking: int = 0
    gpu_numbers: dict[str, int] = Field(default_factory=dict)  # by GPU UUID
    boot_id: str = ""  # of the boot in which those numbers were given
    recent_use: dict[str, float] = Field(default_factory=dict)
    recent_short_use: dict[str, float] = Field(default_factory=dict)
    recent_use_at: float = 0
    steady_at: float = 0  # the time by the daemon's SteadyClock
    uptime_s: float = 0  # of the machine, at that time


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
    """What a daemon loads as it starts."""

    saved_state: SavedState
    jobs: list[Job | PackedJob]  # oldest first
    sweeps: list[tuple[Sweep, Grid]]
    recent: list[Job]  # oldest first
    recent_sweeps: list[Sweep]
    past_runs: list[RunStats]


def _attempt_in_rq(job: Job | None) -> str | None:
    """The id of the job's running attempt, unless a client runs it in place of a worker."""
    return job.attempt_id if job and job.state is State.RUNNING and not job.holder else None


def _outcome(job: Job | None, attempt_id: str) -> State:
    """How that attempt ended. One of which the record says nothing counts as failed."""
    for number, attempt in enumerate(job.attempts, job.attempt_number - len(job.attempts) + 1) if job else ():
        if attempt.result and attempt_id.endswith(f"-{number}"):
            return attempt.result.state
    return State.FAILED


def _ask_stamp(pipeline: Pipeline) -> Pipeline:
    """Queues two reads, whose replies change whenever a job's or a sweep's record is written or removed."""
    pipeline.get(LAST_COMMIT)
    pipeline.hlen(JOBS)
    return pipeline


class Store:
    def __init__(self, connection: Redis, index_path: Path | None = None) -> None:
        self.index = SearchIndex(index_path, self) if index_path else None
        self._redis: Any = connection  # redis-py types each reply as possibly awaitable
        self._run_queue = RunQueue(connection)
        self.history = History(connection)
        self._steady_at = 0.0  # as last saved

    def load(self) -> Saved:
        saved_state = SavedState.decode(self._redis.get(SAVED_STATE) or "{}")
        if saved_state.format > STATE_FORMAT:
            raise Unavailable("This state was written by a newer gpuq: upgrade gpuq to open it.")
        self._steady_at = saved_state.steady_at
        if self.index:
            self.index.open(self._stamp())
        sweep_ids = sorted(map(int, self._redis.smembers(OPEN_SWEEPS)))
        sweeps = list(self._with_grids(self._fetch(SWEEPS, Sweep, sweep_ids)))
        recent = self.jobs(self._redis.zrange(ENDED, -RECENT_JOBS, -1))
        ended_sweeps = {job.sweep for job in recent if job.sweep} - set(sweep_ids)
        jobs = list(self._read(JOBS, AlikeDecoder().decode, sorted(map(int, self._redis.smembers(OPEN)))))
        whole = (job for job in jobs if not isinstance(job, PackedJob))
        self._run_queue.upgrade(list(filter(None, map(_attempt_in_rq, whole))))
        return Saved(
            saved_state=saved_state,
            jobs=jobs,
            sweeps=sweeps,
            recent=recent,
            recent_sweeps=list(self._fetch(SWEEPS, Sweep, sorted(ended_sweeps))),
            past_runs=[RunStats.decode(text) for text in self._redis.lrange(PAST_RUNS, 0, -1)],
        )

    def jobs(self, ids: Sequence[int]) -> list[Job]:
        return list(self._fetch(JOBS, Job, ids))

    def refresh_index(self) -> None:
        if self.index:
            self.index.refresh()

    def every_job(self) -> Iterator[Job]:
        return self._fetch(JOBS, Job, sorted(map(int, self._redis.hkeys(JOBS))))

    def every_sweep(self) -> Iterator[Sweep]:
        return self._fetch(SWEEPS, Sweep, self._redis.hkeys(SWEEPS))

    def in_history(self, ids: Sequence[int]) -> set[int]:
        """Those of the jobs that have ended, and have not been pruned."""
        scores = self._redis.zmscore(ENDED, list(ids)) if ids else ()
        return {job_id for job_id, score in zip(ids, scores, strict=True) if score is not None}

    def states(self, ids: Sequence[int]) -> dict[int, State]:
        return {job.id: job.state for job in self._fetch(JOBS, Job, ids)}

    def failed(self, ids: Sequence[int]) -> list[int]:
        """Decoding takes most of the time, so only records that contain "failed" are decoded."""
        texts = self._redis.hmget(JOBS, list(ids))
        suspects = [job_id for job_id, text in zip(ids, texts, strict=True) if text and b'"failed"' in text]
        return [job_id for job_id, state in self.states(suspects).items() if state is State.FAILED]

    def sweep_around(self, any_id: int) -> tuple[Sweep, Grid] | None:
        """The sweep with this id, or with a member that has it."""
        nearest = self._redis.zrevrangebyscore(SWEEP_IDS, any_id, 0, start=0, num=1)
        around = (sweep for sweep in self._fetch(SWEEPS, Sweep, nearest) if any_id <= sweep.id + sweep.size)
        return next(self._with_grids(around), None)

    def _with_grids(self, sweeps: Iterable[Sweep]) -> Iterator[tuple[Sweep, Grid]]:
        """Leaves out a sweep whose grid cannot be read, or which another thread has pruned since it was read."""
        return ((sweep, grid) for sweep in sweeps for grid in self._fetch(GRIDS, Grid, [sweep.id]))

    def environment(self, digest: str) -> dict[str, str] | None:
        return read_environment(self._redis, digest)

    def _fetch[Stored: Record](self, key: str, kind: type[Stored], ids: Sequence[int]) -> Iterator[Stored]:
        return self._read(key, kind.decode, ids)

    def _read[Stored](self, key: str, decode: Callable[[bytes], Stored], ids: Sequence[int]) -> Iterator[Stored]:
        for start in range(0, len(ids), CHUNK):
            chunk = list(ids[start : start + CHUNK])
            for any_id, text in zip(chunk, self._redis.hmget(key, chunk), strict=True):
                try:
                    if text:
                        yield decode(text)
                except ValueError as error:  # one bad record must not keep the daemon from starting
                    log.error("Record %d of %s cannot be read, and is left as it is: %s", int(any_id), key, error)

    def has_committed(self, changes: Changes) -> bool:
        """Redis may have applied a transaction even though its answer never came."""
        committed = bool(self._redis.get(LAST_COMMIT) == changes.token.encode())
        if committed and self.index:
            self.index.update("unknown", self._stamp(), (), ())
        return committed

    def _stamp(self) -> str:
        return str(_ask_stamp(self._redis.pipeline()).execute())

    def _execute(
        self, pipeline: Pipeline, jobs: Collection[Job] = (), sweeps: Collection[Sweep] = (), gone: Collection[int] = ()
    ) -> None:
        """Ends a transaction that began with `_ask_stamp`, and tells the index what it changed."""
        replies = _ask_stamp(pipeline).execute()
        if self.index:
            self.index.update(str(replies[:2]), str(replies[-2:]), jobs, sweeps, gone)

    def commit(self, changes: Changes) -> None:
        if changes.saved_state:
            self._steady_at = changes.saved_state.steady_at
        with self._redis.pipeline() as pipeline:
            pipeline.multi()  # RQ would call this itself, which fails once commands are queued
            _ask_stamp(pipeline)
            # These come before the jobs, so that an attempt that has ended since is not left in the queue.
            for attempt_id in changes.offers_to_repeat:
                self._run_queue.enqueue_again(attempt_id, pipeline)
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
            for name in changes.gone_workers:
                self._run_queue.forget_worker(name, pipeline)
            changes.history.write(pipeline)
            pipeline.set(LAST_COMMIT, changes.token)
            self._execute(pipeline, [job for _, job in changes.jobs.values()], list(changes.sweeps.values()))

    def _write_job(self, stored: Job | None, job: Job, pipeline: Pipeline) -> None:
        """Writes the record, and tells RQ of an attempt that has started or ended."""
        key, text = str(job.id), job.encode(defaults=False)  # a fifth less for Redis to hold and load
        pipeline.hset(JOBS, key, text)
        if job.ended_at:
            # A job that ends while the clock is far behind must not look old once the clock is right.
            kept_from = job.ended_at if job.ended_at > self._steady_at - MISDATED_S else self._steady_at
            pipeline.srem(OPEN, key)
            pipeline.zadd(ENDED, {key: kept_from})
            pipeline.incrby(ENDED_BYTES, len(text))
            if job.sweep:
                pipeline.hincrby(ENDED_MEMBERS, str(job.sweep))
            pipeline.zadd(ENVIRONMENT_USE, {job.environment: kept_from})
        elif not stored:
            pipeline.sadd(OPEN, key)
        before, now = _attempt_in_rq(stored), _attempt_in_rq(job)
        if before and before != now:
            self._run_queue.mark_ended(before, _outcome(job, before), pipeline)
        if now and now != before:
            # With no stored record, the job may be one that is stored again after a repair.
            # One that could not start has used this attempt's id before.
            (self._run_queue.enqueue if stored and not job.trouble else self._run_queue.enqueue_again)(now, pipeline)

    def clean_up_rq(self) -> None:
        """Removes old attempts and dead workers from RQ's registries. It must not overlap a commit."""
        self._run_queue.forget_old_attempts()
        with self._redis.pipeline() as pipeline:
            for name in self._run_queue.dead_workers():
                self._run_queue.forget_worker(name, pipeline)
            # A slow worker can mark an attempt as executing just after it was cancelled, or run by another worker.
            executing = {attempt_id: int(attempt_id.partition("-")[0]) for attempt_id in self._run_queue.executing()}
            jobs = {job.id: job for job in self.jobs(list(executing.values()))}
            for attempt_id, job_id in executing.items():
                if attempt_id != _attempt_in_rq(job := jobs.get(job_id)):
                    self._run_queue.mark_ended(attempt_id, _outcome(job, attempt_id), pipeline)
            pipeline.execute()

    def correct_future_dates(self, now: float) -> None:
        """What was stored while the clock was far ahead would otherwise stay until that date."""
        for key in (ENDED, ENVIRONMENT_USE):
            if misdated := self._redis.zrangebyscore(key, now + MISDATED_S, "+inf"):
                self._redis.zadd(key, dict.fromkeys(misdated, now))
        self.history.forget_after(now + MISDATED_S)
        self._run_queue.forget_attempts_after(now + MISDATED_S)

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
            gone = list(ids)
            _ask_stamp(pipeline)
            pipeline.hdel(JOBS, *ids).zrem(ENDED, *ids).decrby(ENDED_BYTES, freed if len(ids) < ended else size)
            for sweep_id, members in Counter(job.sweep for job in jobs if job.sweep).items():
                if int(self._redis.hget(ENDED_MEMBERS, sweep_id) or 0) > members:
                    pipeline.hincrby(ENDED_MEMBERS, sweep_id, -members)
                else:
                    pipeline.hdel(ENDED_MEMBERS, sweep_id).hdel(SWEEPS, sweep_id).hdel(GRIDS, sweep_id)
                    pipeline.zrem(SWEEP_IDS, sweep_id)
                    gone.append(sweep_id)
            self._execute(pipeline, gone=gone)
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
        # The append-only file holds the environments until a rewrite that began after the deletion. If an earlier
        # rewrite is still running, they stay listed, and the next call tries again.
        if not self._redis.info("persistence")["aof_rewrite_in_progress"]:
            self._redis.bgrewriteaof()
            self._redis.zrem(ENVIRONMENT_USE, *stale)
