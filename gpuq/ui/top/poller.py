"""Makes all of `top`'s requests in a thread, so that a daemon that does not answer never freezes the keys."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rich.text import Text

from gpuq.client.feed import REFRESH_S, Feed, LiveView, connect
from gpuq.errors import GpuqError
from gpuq.home import Home
from gpuq.models.base import Record
from gpuq.protocol import Look, Message, Rerun, Submitted
from gpuq.ui.curves import Detail, JobFeed
from gpuq.ui.top.detail import log_tail

DETAIL_REFRESH_S = 1


@dataclass(frozen=True, kw_only=True)
class Update:
    live_view: LiveView
    detail: Detail | None = None
    log: Sequence[Text] = ()
    remark: str | None = None


class Poller(threading.Thread):
    def __init__(self, home: Home, look: Look) -> None:
        super().__init__(daemon=True)
        self.home = home
        self._requests: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self._job: JobFeed | None = None
        self._stopping = False
        self.look = look
        self.latest: Update | None = None
        self.on_update: Callable[[Update], object] = lambda _: None

    def ask(self, request: Record | None = None) -> None:
        """Sends a request, if any, and then refreshes at once."""
        self._requests.put(request)

    def follow(self, any_id: int | None) -> None:
        self._job = JobFeed(self.home, any_id) if any_id else None
        self.ask()

    def stop(self) -> None:
        self._stopping = True
        self.ask()
        self.join(1)

    def run(self) -> None:
        request = None
        with Feed(self.home) as feed:
            while not self._stopping:
                remark = self._send(request) if request else None
                self.latest = self._read(feed, remark)
                self.on_update(self.latest)
                request = None
                with suppress(queue.Empty):
                    request = self._requests.get(timeout=DETAIL_REFRESH_S if self._job else REFRESH_S)

    def _read(self, feed: Feed, remark: str | None) -> Update:
        live_view = feed.read(self.look)
        if not (job := self._job) or not live_view.connected:
            return Update(live_view=live_view, remark=remark)
        try:
            detail = job.read()
        except GpuqError as error:
            return Update(live_view=live_view, remark=str(error))
        return Update(live_view=live_view, detail=detail, log=log_tail(detail.shown), remark=remark)

    def _send(self, request: Record) -> str:
        try:
            with connect(self.home) as client:
                if isinstance(request, Rerun):
                    return f"Queued again as {client.call(request, Submitted).id}."
                return client.call(request, Message).text
        except GpuqError as error:
            return str(error)
