"""Waiting jobs in little memory.

A `Job` takes about 9 kB. A long queue comes from a loop, so its jobs differ in little more than their arguments.
"""

import sys
from collections.abc import Hashable, Iterator, MutableMapping
from typing import NamedTuple

from gpuq.models.base import Record
from gpuq.models.job import Job
from gpuq.models.request import Account

# How many kinds of job are remembered, for later ones to be compared with.
MAX_KINDS = 1024


class PackedJob(NamedTuple):
    """A job that equals `like` in all but these values."""

    like: Job
    name: str
    id: int
    argv: tuple[str, ...]
    submitted_at: float
    queued_at: float

    @classmethod
    def of(cls, job: Job, like: Job) -> PackedJob:
        argv = tuple(map(sys.intern, job.command.argv))
        return cls(like, job.name, job.id, argv, job.submitted_at, job.queued_at)

    def unpack(self) -> Job:
        like, name, job_id, argv, submitted_at, queued_at = self
        command = like.command.model_copy(update={"argv": argv})
        own = {"name": name, "id": job_id, "command": command, "submitted_at": submitted_at, "queued_at": queued_at}
        return like.model_copy(update=own)

    # These let a pass over the whole queue read either kind of entry.
    @property
    def account(self) -> Account:
        return self.like.account

    @property
    def sweep(self) -> None:
        return None

    @property
    def attempt_number(self) -> int:
        return 0


def can_pack(job: Job) -> bool:
    """A sweep keeps its own members small, and few waiting jobs have run or travelled before."""
    return job.state.waiting and not (job.sweep or job.attempt_number or job.route or job.holder)


def unpacked(entry: Job | PackedJob) -> Job:
    return entry.unpack() if isinstance(entry, PackedJob) else entry


def _sharing[Kind: Record](record: Kind, like: Kind) -> Kind:
    """An equal record, made of `like`'s parts wherever those are equal."""
    own = {name: value for name, value in record if value != getattr(like, name)}
    for name, value in own.items():
        if isinstance(value, Record) and type(other := getattr(like, name)) is type(value):
            own[name] = _sharing(value, other)
    return like.model_copy(update=own)


class PackedJobs(MutableMapping[int, Job]):
    """Jobs by id. Reading a packed one takes some microseconds, so a pass over all of them should use `entries`."""

    def __init__(self) -> None:
        self.entries: dict[int, Job | PackedJob] = {}
        self._latest: dict[Hashable, Job] = {}

    def add(self, job: Job) -> Job:
        """Returns an equal job, whose parts can be kept at no further cost."""
        if not can_pack(job):
            self.entries[job.id] = job
            return job
        kind = job.account, *vars(job.resources).values(), job.command.folder, job.environment
        if like := self._latest.pop(kind, None):
            packed = PackedJob.of(job, like)
            if (same := packed.unpack()) == job:
                self.entries[job.id], self._latest[kind] = packed, like
                return same
            job = _sharing(job, like)
        self.entries[job.id] = self._latest[kind] = job
        if len(self._latest) > MAX_KINDS:
            del self._latest[next(iter(self._latest))]
        return job

    def copy(self) -> PackedJobs:
        copy = PackedJobs()
        copy.entries = self.entries.copy()
        return copy

    def __getitem__(self, job_id: int) -> Job:
        return unpacked(self.entries[job_id])

    def __setitem__(self, job_id: int, job: Job) -> None:
        self.add(job)

    def __delitem__(self, job_id: int) -> None:
        del self.entries[job_id]

    def __contains__(self, job_id: object) -> bool:
        return job_id in self.entries

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)
