"""The daemon's small state: the last id, drains, the GPUs' numbers, and recent use for fair share."""

import logging
import os
import time
from contextlib import suppress

from gpuq.daemon.journal import Journal
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.host.processes import boot_id
from gpuq.scheduler.fairshare import RecentUse
from gpuq.store.records import SavedState

REPAIR_SHOWN_S = 86400

log = logging.getLogger(__name__)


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
        self._repair: tuple[float, str] | None = None

    @property
    def repair_notice(self) -> str | None:
        return self._repair[1] if self._repair and time.time() - self._repair[0] < REPAIR_SHOWN_S else None

    def report_repair(self, report: str) -> None:
        """Redis's file was damaged and has been repaired, which `gpuq status` says for a day."""
        log.error("%s.", report)
        self._repair = time.time(), f"{report}."

    def named_or_latest(self, uid: int, any_id: int | None) -> int:
        if found := any_id or self.latest.get(uid):
            return found
        raise Refused("You have submitted no job yet: give the id of one from `gpuq status`.")

    def take_ids(self, uid: int, number: int, drawn: int | None = None) -> int:
        """Returns the first of `number` new ids. With several hosts, that is the one `drawn` from the cluster."""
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
