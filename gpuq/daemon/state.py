"""The daemon's small state: the last id, drains, bookings, the GPUs' numbers, recent use, and its clock."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from gpuq.daemon.journal import Journal
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.host.processes import boot_id
from gpuq.models.bookings import BookingRecord, BookingView
from gpuq.scheduler.snapshot import Card, RecentUse
from gpuq.store.records import SavedState

REPAIR_SHOWN_S = 86400
# A booking counts towards its owner's limit for this long after its end.
BOOKING_WINDOW_S = 7 * 86400
# For each second that really passes, the steady clock moves at most this many seconds towards the wall clock.
SLEW = 10

log = logging.getLogger(__name__)


def uptime_s() -> float:
    """Nobody can set this clock. Unlike the monotonic one, it counts the time for which the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass
class SteadyClock:
    """Follows the wall clock but never jumps, so a wrong date cannot make stored data look old."""

    at: float
    uptime_s: float  # when it showed that time

    def read(self, wall: float, uptime_s: float) -> float:
        elapsed_s, self.uptime_s = uptime_s - self.uptime_s, uptime_s
        self.at = min(max(wall, self.at + elapsed_s * (1 - SLEW)), self.at + elapsed_s * (1 + SLEW))
        return self.at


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
        self.bookings = {booking.id: booking for booking in saved.bookings}
        self.last_booking = saved.last_booking
        # Jobs name GPUs by number. With none left, or after a reboot, gpuq goes back to the driver's numbers.
        self.gpu_numbers = dict(saved.gpu_numbers) if has_jobs and saved.boot_id == boot_id() else {}
        saved_at = saved.recent_use_at or time.time()
        since_s = saved.uptime_s if saved.boot_id == boot_id() else None
        self._clock = SteadyClock(saved.steady_at or saved_at, since_s or uptime_s())
        # Use fades by uptime. Only the wall clock can tell how long the machine was off.
        charged_at = since_s or uptime_s() - max(0, time.time() - saved_at)
        self.recent_use = RecentUse(at=charged_at, use=saved.recent_use, short_use=saved.recent_short_use)
        self._repair: tuple[float, str] | None = None

    def steady_time(self) -> float:
        return self._clock.read(time.time(), uptime_s())

    @property
    def repair_notice(self) -> str | None:
        return self._repair[1] if self._repair and uptime_s() - self._repair[0] < REPAIR_SHOWN_S else None

    def report_repair(self, report: str) -> None:
        """Redis's file was damaged and has been repaired, which `gpuq status` says for a day."""
        log.error("%s.", report)
        self._repair = uptime_s(), f"{report}."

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

    def recent_bookings(self) -> list[BookingRecord]:
        """Those that have not ended, and those that have lately. The rest are forgotten."""
        oldest = min(time.time(), self.steady_time()) - BOOKING_WINDOW_S
        self.bookings = {each.id: each for each in self.bookings.values() if each.ends_at > oldest}
        return list(self.bookings.values())

    def booking_views(self, cards: Sequence[Card], host: str | None) -> list[BookingView]:
        """Those that have not ended, the earliest first, on such of their cards as are still there."""
        now = time.time()
        views = (
            BookingView(
                id=each.id,
                user=each.user,
                gpus=tuple(card.index for card in cards if card.uuid in each.uuids),
                host=host,
                begins_at=each.begins_at,
                ends_at=each.ends_at,
            )
            for each in self.bookings.values()
            if each.ends_at > now
        )
        return sorted(views, key=lambda view: view.begins_at)

    def save(self) -> None:
        self._journal.changes.saved_state = SavedState(
            last_id=self.last_id,
            latest=self.latest,
            drains=self.drains,
            bookings=tuple(self.recent_bookings()),
            last_booking=self.last_booking,
            gpu_numbers=self.gpu_numbers,
            boot_id=boot_id(),
            recent_use=dict(self.recent_use.use),
            recent_short_use=dict(self.recent_use.short_use),
            recent_use_at=time.time(),
            steady_at=self.steady_time(),
            uptime_s=self._clock.uptime_s,
        )
