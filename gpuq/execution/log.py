"""A job's log, which is its user's own file. The caller must be acting as that user."""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from gpuq.execution.figures import Figures, as_report, reported
from gpuq.home import under_umask
from gpuq.models.job import Job
from gpuq.text import printable
from gpuq.units import MIB, format_size

TAIL_BYTES = 64 * 1024
# A job is not started on a disk with less room than this, since its output would be lost.
LEAST_FREE_BYTES = MIB
# Of its limit, a log that is cut keeps this share from its start, and as much from its end.
KEPT_SHARE = 1 / 64
# The search for its results stops after this long, since the job may be filling the disk meanwhile.
SEARCH_S = 10
# O_NONBLOCK keeps a FIFO or a device from holding the worker up.
_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK
_RECEIPT = re.compile(r"^gpuq: job ([0-9]+) .*\n\Z", re.MULTILINE)


class Log:
    def __init__(self, job: Job, path: str) -> None:
        batch = job.command.batch
        if batch:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        elif not job.command.output:
            with under_umask(0o077):
                os.makedirs(job.command.log_folder, exist_ok=True)
        self.descriptor = os.open(path, _FLAGS, 0o666 if job.command.output else 0o600)
        self._is_file = stat.S_ISREG(os.fstat(self.descriptor).st_mode)
        self._start = 0
        try:
            if self._is_file:
                disk = os.fstatvfs(self.descriptor)
                if disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                # Later attempts add to the log.
                if len(job.attempts) == 1 and not (batch and batch.append) and self._lock(fcntl.LOCK_EX) and self._size:
                    self._start_afresh(job, path)
                self._lock(fcntl.LOCK_SH)
        except OSError:
            self.close()
            raise
        os.set_blocking(self.descriptor, True)
        self._start = self._size

    def _lock(self, kind: int) -> bool:
        """Every running job has a shared lock on its log. A file system with no locks counts as unlocked."""
        try:
            fcntl.flock(self.descriptor, kind | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _start_afresh(self, job: Job, path: str) -> None:
        """What the file holds is moved aside. If that cannot be done, this job adds to it."""
        receipt = _RECEIPT.search(self.tail())
        if job.command.batch and not receipt:  # as Slurm does
            os.ftruncate(self.descriptor, 0)
            return
        path, mode = os.path.realpath(path), stat.S_IMODE(os.fstat(self.descriptor).st_mode)
        with suppress(OSError):
            if not os.path.lexists(aside := f"{path}.job-{receipt[1]}" if receipt else f"{path}.before-{job.id}"):
                os.rename(path, aside)
                earlier, self.descriptor = self.descriptor, os.open(path, _FLAGS, mode)
                os.close(earlier)

    @property
    def _size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def tail(self) -> str:
        """The end of what this attempt wrote."""
        with suppress(OSError):
            if self._is_file:
                start = max(self._start, self._size - TAIL_BYTES)
                return os.pread(self.descriptor, TAIL_BYTES, start).decode(errors="replace")
        return ""

    def keep_within(self, limit_mib: int) -> None:
        """Cuts out the middle of this attempt's output but for its results. The job then appends at the new end."""
        with suppress(OSError):
            if not self._is_file or self._size - self._start <= limit_mib * MIB:
                return
            kept = int(limit_mib * MIB * KEPT_SHARE)
            mark = f"\ngpuq: the log passed {format_size(limit_mib)} (jobs.log_limit), so lines are left out here\n"
            # Opened anew, since the job's own descriptor can only append.
            with open(f"/proc/self/fd/{self.descriptor}", "r+b") as file:
                report = as_report(self._figures_before_last(kept // 2, file))
                size = self._size
                end = os.pread(self.descriptor, kept, size - kept)
                file.seek(self._start + kept)
                file.write(mark.encode() + report + end)
                file.flush()
                file.write(os.pread(self.descriptor, kept, size))  # what the job has added meanwhile
                file.truncate()

    def _figures_before_last(self, size: int, file: BinaryIO) -> Figures:
        """Reads what the job adds meanwhile too, until no more than `size` bytes are unread."""
        figures: Figures = {}
        read_to, deadline = self._start, time.monotonic() + SEARCH_S
        while (end := self._size) - read_to > size and time.monotonic() < deadline:
            figures |= reported(file, read_to, deadline)
            read_to = end
        return figures

    def add(self, lines: Iterable[str]) -> None:
        """On a full disk the lines are dropped, and the job goes on."""
        text = "".join(f"gpuq: {printable(line)}\n" for line in lines)
        with suppress(OSError):
            if text and self._is_file:
                mid_line = self._size and os.pread(self.descriptor, 1, self._size - 1) != b"\n"
                os.write(self.descriptor, ("\n" + text if mid_line else text).encode())

    def close(self) -> None:
        with suppress(OSError):
            os.close(self.descriptor)
