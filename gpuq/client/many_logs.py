"""The logs of several jobs as one stream, with the job's id before each line."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpuq.client.connection import Client
from gpuq.client.logs import BLOCK, open_log, read
from gpuq.client.naming import OPEN
from gpuq.client.search import ids_among, jobs_under, readable_jobs
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.models.found import FoundJob
from gpuq.models.search import Criteria
from gpuq.models.states import State

POLL_S = 0.25
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@dataclass
class _Place:
    at: int | None = None  # None until the log is first read
    rest: bytes = b""  # of a line that has no end yet


class ManyLogs:
    """No file stays open, since a sweep can have more jobs than a process may have files."""

    def __init__(self, ids: Sequence[int], last_lines: int | None, warn: Callable[[str], None]) -> None:
        self._ids, self._last_lines, self._warn = ids, last_lines, warn
        self._places: dict[int, _Place] = {}
        self._unreadable: set[int] = set()
        self.jobs = readable_jobs(ids, warn)
        self._width = len(str(self.jobs[-1].id))

    def read(self, follow: bool) -> Iterator[tuple[FoundJob, Iterable[bytes]]]:
        for job in self.jobs:
            yield job, self._new_lines(job, is_last=not follow or bool(job.ended_at))
        unended = {job.id for job in self.jobs if follow and not job.ended_at}
        self._last_lines = None  # a job that has not started has no earlier output to skip
        while unended:
            time.sleep(POLL_S)
            try:
                jobs = self._running_or_ended(unended)
            except GpuqError:
                continue  # the jobs outlive the daemon
            for job in jobs:
                yield job, self._new_lines(job, is_last=bool(job.ended_at))

    def _running_or_ended(self, unended: set[int]) -> list[FoundJob]:
        """Takes those that have ended out of `unended`."""
        with Client(Home.find()) as client:
            running = ids_among(client, self._ids, Criteria(states=(State.RUNNING,)))
            missing = unended - ids_among(client, self._ids, Criteria(states=OPEN))
            wanted = sorted(running & unended | missing)
            jobs = jobs_under(client, wanted)
        unended -= {*wanted} - {job.id for job in jobs if not job.ended_at}
        return jobs

    def _new_lines(self, job: FoundJob, is_last: bool) -> Iterator[bytes]:
        if not job.attempt or not job.log or job.id in self._unreadable:
            return
        try:
            file = open_log(job)
        except Refused as error:
            self._unreadable.add(job.id)
            self._warn(str(error))
            return
        if not file:
            if job.exit_code is not None:
                self._warn(f"The log of job {job.id} has been moved or deleted.")
            return
        place, prefix = self._places.setdefault(job.id, _Place()), f"{job.id:>{self._width}}: ".encode()
        with file:
            file.seek(place.at if place.at and place.at <= os.fstat(file.fileno()).st_size else 0)
            for block in read(file, self._last_lines if place.at is None else None):
                lines = _LINE.findall(place.rest + block)
                # A carriage return may be half of a CRLF.
                place.rest = lines.pop() if not lines[-1].endswith(b"\n") and len(lines[-1]) < BLOCK else b""
                yield b"".join(prefix + line for line in lines)
            place.at = file.tell()
        if is_last and place.rest:
            yield prefix + place.rest + b"\n"
