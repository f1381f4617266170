"""The end, and the exit code, of a process that is not the caller's child."""

import ctypes
import fcntl
import math
import os
import select
import struct
import time
from contextlib import suppress
from pathlib import Path

from gpuq.host.exit_event import exit_status, listen_for_exit
from gpuq.host.processes import ProcessId

POLL_S = 0.2
_SYS_PIDFD_OPEN = 434  # on every architecture that has CUDA
# From linux/pidfd.h. The struct begins with a mask of what is wanted, and its first version ends with the status.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_INFO = struct.Struct("Q52xi")


class ExitWatch:
    """Linux 6.15 and later keep a process's exit status for whoever has held its pidfd since before it ended."""

    def __init__(self, process: ProcessId, wants_code: bool = False) -> None:
        self._process = process
        self._events = listen_for_exit(process.pid) if wants_code else None  # for older kernels
        # Not os.pidfd_open, which the portable builds of Python lack.
        handle: int = ctypes.CDLL(None).syscall(_SYS_PIDFD_OPEN, process.pid, 0)
        self._handle = handle if handle >= 0 else None
        if not process.alive:  # so the pid may have been another's
            self.close()

    def wait(self, timeout_s: float = math.inf) -> bool:
        """Returns whether it has ended."""
        deadline = time.monotonic() + timeout_s
        while self._process.alive and (left_s := deadline - time.monotonic()) > 0:
            if self._handle is None:  # Linux before 5.3
                time.sleep(min(left_s, POLL_S))
            else:
                select.select([self._handle], [], [], None if left_s == math.inf else left_s)
        return not self._process.alive

    def code(self) -> int | None:
        """Once it has ended. Negative after a signal, and None if it cannot be known."""
        # In this order, since the kernel moves the status from one place to the other when the process is reaped.
        status = self._status_of_zombie()
        status = self._status_kept() if status is None else status
        if status is None and self._events and not self._process.alive:
            status = exit_status(self._events)
        return None if status is None else os.waitstatus_to_exitcode(status)

    def close(self) -> None:
        if self._events:
            self._events.close()
        if self._handle is not None:
            os.close(self._handle)
            self._handle = None

    __del__ = close

    def _status_of_zombie(self) -> int | None:
        with suppress(OSError, IndexError):
            fields = Path(f"/proc/{self._process.pid}/stat").read_bytes().rpartition(b") ")[2].split()
            # A reader with no right to trace the process is shown 0 for its status, and for its wait channel too.
            if fields[0] == b"Z" and int(fields[19]) == self._process.start and int(fields[32]):
                return int(fields[49])
        return None

    def _status_kept(self) -> int | None:
        if self._handle is not None:
            with suppress(OSError):
                mask, status = _INFO.unpack(fcntl.ioctl(self._handle, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0)))
                return status if mask & _PIDFD_INFO_EXIT else None
        return None
