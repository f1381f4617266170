"""Keeps one process's peaks in a file that is fresh whenever the process is killed."""

import _thread
import atexit
import json
import os
import sys
import time
from contextlib import suppress

from .card_guard import visible_cards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # By CUDA's number for each GPU: the peak bytes of live tensors, and of the pool if known.
    Peaks = dict[int, tuple[int, int | None]]

FIRST_PAUSE_S = 0.1
LONGEST_PAUSE_S = 1.0
# Every write covers the last one, so the file is never truncated and never half written.
FILE_BYTES = 2048

_started: "list[PeakWriter]" = []


def finish() -> None:
    """The last write, for a process that outlives its reservation."""
    while _started:
        _started.pop().write(last=True)


class PeakWriter:
    def __init__(self, framework: str, read: "Callable[[], Peaks]") -> None:
        self._framework = framework
        self._read = read
        self._pid: int | None = None

    def start(self) -> None:
        """Call once the framework is on the GPU: a process that may still fork safely gets no thread."""
        if self._pid == os.getpid():
            return
        now = time.monotonic()
        self._path = os.path.join(os.environ["GPUQ_JOB_PEAKS"], f"{self._framework}-{os.getpid()}-{now}.json")
        self._cards = visible_cards()
        self._record: dict[str, Any] = {
            "framework": self._framework,
            "first_s": now,
            "tensors": {},
            "pool": {},
        }
        self._lock = _thread.allocate_lock()
        self._pid = os.getpid()
        _started.append(self)
        atexit.register(self.write, last=True)
        if "multiprocessing.util" in sys.modules:  # its forked children skip atexit
            sys.modules["multiprocessing.util"].Finalize(None, self.write, exitpriority=0)
        # Not threading.Thread: some scripts join every thread that they can list.
        _thread.start_new_thread(self._keep_writing, ())

    def write(self, last: bool = False) -> None:
        if self._pid != os.getpid() or not self._lock.acquire(timeout=LONGEST_PAUSE_S):
            return
        try:
            with suppress(Exception):
                if self._pid is not None:
                    self._update()
                    self._save()
            if last:  # a thread inside a framework's C++ when Python shuts down aborts the process
                self._pid = None
        finally:
            self._lock.release()

    def _keep_writing(self) -> None:
        pause_s = FIRST_PAUSE_S
        while self._pid is not None:
            time.sleep(pause_s)
            self.write()
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    def _update(self) -> None:
        self._record["last_s"] = time.monotonic()
        for device, (tensors, pool) in self._read().items():
            card = self._cards[device]
            for sizes, size in (self._record["tensors"], tensors), (self._record["pool"], pool):
                if size:
                    sizes[card] = max(size, sizes.get(card, 0))  # scripts reset the framework's own peak

    def _save(self) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            os.write(descriptor, json.dumps(self._record).ljust(FILE_BYTES).encode())
        finally:
            os.close(descriptor)
