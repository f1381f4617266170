"""The two files of a pause: the daemon's order, and each process's report. hook/pause.py is the other side.

Times are on the machine's monotonic clock.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from pydantic import Field

from gpuq.caps.peaks import Bytes, read_files
from gpuq.models.attempt_files import Pausing
from gpuq.models.base import Record


class Order(Record):
    until_s: float  # it lapses then, so that a dead daemon leaves nothing paused
    note: str  # for the job's log
    lent: bool = False  # another job has been given its room
    ending: bool = False  # it must go on at once, to act on a signal


class PauseReport(Record):
    seen_s: float  # when the process was last at a safe point, to within a second
    kept: dict[str, Bytes]  # by GPU UUID, what its allocator would hold if it paused there
    ranks: int = 1
    group: str | None = None  # the same for ranks that work together
    stopped: bool = False  # it waits, and has given back its cache
    woke_s: float = Field(default=0, ge=0)


def write_order(path: str, order: Order) -> None:
    """The file is the daemon's own, in its own folder, and any job can read it."""
    with open(f"{path}.new", "wb") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(order.encode())
    os.rename(file.name, path)


def remove_order(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def read_pause_reports(folder: str, owner: int, pids: Iterable[int]) -> dict[int, PauseReport]:
    return read_files(folder, owner, pids, ".pause", PauseReport) or {}


def uncounted_s(pausing: Pausing, reports: dict[int, PauseReport], now_s: float) -> float:
    """How long the job has stood still since its paused time was last counted, even if the daemon has died since."""
    if pausing.counted_s is None or not all(pid in reports for pid in pausing.pids):
        return 0
    until_s = min((now_s if reports[pid].stopped else reports[pid].woke_s for pid in pausing.pids), default=0)
    return max(0, min(until_s, now_s) - pausing.counted_s)
