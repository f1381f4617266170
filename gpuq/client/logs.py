"""Reads a job's log. It is the user's own file, so the daemon has no part in this."""

import math
import os
import re
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from gpuq.client.waiting import follow
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.models.views import JobView, Shown
lazy from gpuq.models.found import FoundJob

BLOCK = 256 * 1024
POLL_S = 0.1
# On a shared filesystem, a new file takes a moment to appear on other hosts.
NEW_FILE_DELAY_S = 3
MAX_CLOCK_SKEW_S = 60
# A progress bar redraws its line with carriage returns, and a gigabyte of that must not count as one line.
_LINE_END = re.compile(rb"\r\n|\r|\n")


def readable_job(shown: Shown) -> JobView:
    if not shown.job:
        sweep_id = shown.subject.id
        raise Refused(f"{sweep_id} is a sweep, and each of its jobs has a log: `gpuq show {sweep_id}` lists them.")
    if shown.job.argv and shown.job.log is None:
        raise Refused(f"Job {shown.job.id} wrote to its own terminal, and has no log: see `gpuq show {shown.job.id}`.")
    if shown.job.log is None:
        raise Refused(f"Job {shown.job.id} is {shown.job.user}'s: only they or an administrator can read its log.")
    return shown.job


def open_log(job: JobView | FoundJob) -> BinaryIO | None:
    """Returns None if the log does not exist yet."""
    assert job.log
    try:
        descriptor = os.open(_own_file(job, job.log), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except FileNotFoundError:
        if job.elsewhere and _log_should_exist(job):
            raise _on_another_host(job) from None
        return None
    except OSError as error:
        if job.elsewhere:
            raise _on_another_host(job) from None
        raise Refused(f"The log {job.log} cannot be read ({error.strerror}): check its owner and mode.") from None
    status = os.fstat(descriptor)
    # This host's own disk can have an older file under the same path.
    if job.elsewhere and _log_should_exist(job) and status.st_mtime < job.submitted_at - MAX_CLOCK_SKEW_S:
        os.close(descriptor)
        raise _on_another_host(job)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise Refused(f"Job {job.id} writes to {job.log}, which keeps nothing: use another --output next time.")
    return open(descriptor, "rb", buffering=0)


def _own_file(job: JobView | FoundJob, log: str) -> str:
    """A later job with the same --output moves the log aside."""
    with suppress(OSError):
        aside = f"{os.path.realpath(log)}.job-{job.id}"
        if job.ended_at and os.stat(aside).st_mtime > job.submitted_at - MAX_CLOCK_SKEW_S:
            return aside
    return log


def _log_should_exist(job: JobView | FoundJob) -> bool:
    return bool(job.ended_at) or time.time() - (job.started_at or math.inf) > NEW_FILE_DELAY_S


def _on_another_host(job: JobView | FoundJob) -> Refused:
    return Refused(f"The log of job {job.id} is on {job.host}: run `gpuq logs {job.id}` there.")


def _start_of_last(lines: int, file: BinaryIO) -> int:
    size = end = file.seek(0, os.SEEK_END)
    while lines and end:
        start = file.seek(max(0, end - BLOCK))
        # The extra byte reveals a CRLF that lies across two blocks.
        ends = [start + match.end() for match in _LINE_END.finditer(file.read(end - start + 1))]
        ends = [place for place in ends if place <= end and place < size]
        if len(ends) >= lines:
            return ends[-lines]
        lines, end = lines - len(ends), start
    return end


def read(file: BinaryIO, last_lines: int | None) -> Iterator[bytes]:
    if last_lines is not None:
        file.seek(_start_of_last(last_lines, file))
    while block := file.read(BLOCK):
        yield block


def read_until_ended(job: JobView, last_lines: int | None, home: Home) -> Iterator[bytes]:
    watch = _Watch(job, home)
    watch.start()
    watch.started.wait()
    file = None
    # A job that has not started has no earlier output to skip.
    last_lines = last_lines if job.attempt else None
    try:
        while True:
            ended = not watch.is_alive()
            if file := file or (open_log(watch.job) if watch.job.attempt else None):
                if os.fstat(file.fileno()).st_size < file.tell():
                    file.seek(0)
                yield from read(file, last_lines)
            last_lines = None
            if ended:
                break
            watch.join(POLL_S)
    finally:
        if file:
            file.close()
    if watch.error:
        raise watch.error


class _Watch(threading.Thread):
    def __init__(self, job: JobView, home: Home) -> None:
        super().__init__(daemon=True)
        self.job, self._home = job, home
        self.started = threading.Event()
        self.error: GpuqError | None = None

    def run(self) -> None:
        try:
            for shown in follow(self.job.id, self._home):
                if shown.job and shown.job.attempt:
                    self.job = shown.job
                    self.started.set()
        except GpuqError as error:
            self.error = error
        finally:
            self.started.set()
