"""The dashboard's requests to the daemon. They ask only for what any user may see, whoever runs the dashboard."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from gpuq.client.feed import Feed, LiveView, connect
from gpuq.home import Home
from gpuq.models.accounting import Report, Totals
from gpuq.models.timeline import AllocationInterval, AllocationIntervals
from gpuq.protocol import Look, ReadIntervals, ReadReport, ReadTotals
from gpuq.ui.curves import Detail, JobFeed

LISTED_WAITING, LISTED_ENDED = 20, 8
MAX_CACHED = 64


class Cache:
    """Keeps recent answers, so that twenty viewers cost the daemon what one does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[float, Any]] = {}

    def get[Value](self, key: Hashable, fresh_s: float, make: Callable[[], Value]) -> Value:
        with self._lock:
            entry = self._entries.pop(key, None)
            if not entry or time.monotonic() >= entry[0]:
                value = make()
                entry = time.monotonic() + fresh_s, value
            self._entries[key] = entry
            if len(self._entries) > MAX_CACHED:
                del self._entries[next(iter(self._entries))]
            found: Value = entry[1]
            return found


class Source:
    def __init__(self, home: Home) -> None:
        self._home, self._feed = home, Feed(home)
        self._live_views, self._jobs = Cache(), Cache()

    def live_view(self) -> LiveView:
        look = Look(waiting=LISTED_WAITING, ended=LISTED_ENDED, public=True)
        return self._live_views.get(None, 0.5, lambda: self._feed.read(look))

    def detail(self, any_id: int) -> Detail:
        return self._jobs.get(any_id, 3600, lambda: JobFeed(self._home, any_id, public=True)).read()

    def report(self, last_s: float) -> Report:
        with connect(self._home) as client:
            return client.call(ReadReport(last_s=last_s), Report)

    def totals(self) -> Totals:
        with connect(self._home) as client:
            return client.call(ReadTotals(), Totals)

    def intervals(self, last_s: float) -> list[AllocationInterval]:
        with connect(self._home) as client:
            pages = client.stream(ReadIntervals(last_s=last_s), AllocationIntervals)
            return [interval for page in pages for interval in page.intervals]
