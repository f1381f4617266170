"""A running job's host RAM, with the pages that its processes share counted once."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from gpuq.host.processes import Process, ram_in_use_mib

# With no more than this outside its largest process, as under a shell, the cheap sum is near enough.
NEGLIGIBLE_MIB = 64
# The exact count is slow for a large job, so it is taken no more often than keeps it to this share of a core.
CPU_SHARE = 0.01

_thread = ThreadPoolExecutor(1)


class RamMeter:
    def __init__(self) -> None:
        self.mib = 0
        self._counted_mib = 0.0
        self._counting: Future[None] | None = None
        self._next_at = 0.0

    def update(self, members: Sequence[Process]) -> None:
        """Never waits: until the exact count comes, the largest process stands for the job."""
        sizes = [process.rss_mib for process in members]
        summed, largest = sum(sizes), max(sizes, default=0)
        if summed - largest <= NEGLIGIBLE_MIB:
            self.mib = round(summed)
            return
        self.mib = round(min(summed, max(largest, self._counted_mib)))
        if (not self._counting or self._counting.done()) and time.monotonic() >= self._next_at:
            self._counting = _thread.submit(self._count, members)

    def _count(self, members: Sequence[Process]) -> None:
        began = time.thread_time()
        self._counted_mib = ram_in_use_mib(members)
        self._next_at = time.monotonic() + (time.thread_time() - began) / CPU_SHARE
