"""The daemon's small state: the last id, drains, the GPUs' numbers, and recent use for fair share."""

import os
import time
from contextlib import suppress

from gpuq.daemon.journal import Journal
from gpuq.home import Home
from gpuq.host.processes import boot_id
from gpuq.scheduler.fairshare import RecentUse
from gpuq.store.records import SavedState


class DaemonState:
    def __init__(self, home: Home, journal: Journal, saved: SavedState, has_jobs: bool) -> None:
        self._journal = journal
        # Also kept outside Redis, so that ids are not reused even if its file loses its end.
        self._last_id_file = os.open(home.private / "last-id", os.O_RDWR | os.O_CREAT, 0o600)
        self.last_id = saved.last_id
        with suppress(ValueError):
            self.last_id = max(self.last_id, int(os.pread(self._last_id_file, 20, 0)))
        self.latest = dict(saved.latest)
        self.drains = dict(saved.drains)
        # Jobs name GPUs by number. With none left, or after a reboot, gpuq goes back to the driver's numbers.
        self.gpu_numbers = dict(saved.gpu_numbers) if has_jobs and saved.boot_id == boot_id() else {}
        self.recent_use = RecentUse(saved.recent_use, saved.recent_use_at or time.time())

    def take_ids(self, uid: int, number: int, drawn: int | None = None) -> int:
        """Returns the first, which in a lab with several hosts was `drawn` from their shared Redis."""
        first = self.latest[uid] = drawn or self.last_id + 1
        self.last_id = max(self.last_id, first + number - 1)
        self.save()
        with suppress(OSError):
            os.pwrite(self._last_id_file, b"%20d" % self.last_id, 0)
        return first

    def save(self) -> None:
        self._journal.changes.saved_state = SavedState(
            last_id=self.last_id,
            latest=self.latest,
            drains=self.drains,
            gpu_numbers=self.gpu_numbers,
            boot_id=boot_id(),
            recent_use=self.recent_use.use,
            recent_use_at=self.recent_use.at,
        )
