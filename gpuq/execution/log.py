"""A job's log, which is its user's own file. The caller must be acting as that user."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from gpuq.home import under_umask
from gpuq.models.job import Job
from gpuq.text import printable

TAIL_BYTES = 64 * 1024


class Log:
    def __init__(self, job: Job, path: str) -> None:
        batch = job.command.batch
        if batch:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        elif not job.command.output:
            with under_umask(0o077):
                os.makedirs(job.command.log_folder, exist_ok=True)
        # Later attempts add to the log. O_NONBLOCK keeps a FIFO or a device from holding the worker up.
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK
        flags |= os.O_TRUNC if len(job.attempts) == 1 and not (batch and batch.append) else 0
        self.descriptor = os.open(path, flags, 0o666 if job.command.output else 0o600)
        os.set_blocking(self.descriptor, True)
        self._is_file = stat.S_ISREG(os.fstat(self.descriptor).st_mode)
        self._start = self._size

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
