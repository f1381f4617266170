"""Follows an executor's jobs from one thread and one connection, however many they are.

It polls, so a restart of the daemon or a job on another host is nothing special. The thread, the folder and the guard
exist only while there are calls, so an executor that is never shut down leaves nothing behind.
"""

import atexit
import os
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from typing import Any

from gpuq.api.calls.files import CallFiles
from gpuq.api.calls.future import Future, cancel_all
from gpuq.api.calls.gpuq_call import outcome_name
from gpuq.client.connection import Client, Stopped
from gpuq.client.logs import NEW_FILE_DELAY_S
from gpuq.client.naming import OPEN
from gpuq.client.search import ids_among
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.models.found import Found, FoundJob
from gpuq.models.search import Criteria
from gpuq.models.states import State
from gpuq.models.views import Shown
from gpuq.protocol import MAX_LISTED, Cancel, Message, Release, Search, Show
from gpuq.units import MAX_IDS

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.005, 0.5
# A pause is this share of the time since the last news, which bounds how late a result can be in proportion.
PAUSE_SHARE = 0.05
# It is also this many times as long as a poll takes, so that a long list does not keep the daemon busy.
PAUSES_A_POLL = 4


_at_work: set[Tracker] = set()


@dataclass
class Call:
    future: Future[Any]
    files: tuple[str, ...]
    root: int = 0  # the id of its sweep, or else its own
    missed_at: float | None = None  # when its outcome was first looked for in vain


class Tracker:
    def __init__(self, home: Home, files: CallFiles, most_at_once: int | None) -> None:
        self._home, self._files, self._most_at_once = home, files, most_at_once
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._submitters = 0
        self._calls: dict[int, Call] = {}  # by job id, until the job has ended
        self._held: deque[int] = deque()
        self._released: set[int] = set()
        self._to_cancel: set[int] = set()
        self._thread: threading.Thread | None = None

    @contextmanager
    def submitting(self) -> Iterator[None]:
        """Keeps the folder in place while calls are written to it."""
        try:
            with self._lock:
                self._submitters += 1
                if not self._thread:
                    self._files.open()
                    self._idle.clear()
                    _at_work.add(self)
                    self._thread = threading.Thread(target=self._run, name="gpuq-executor", daemon=True)
                    self._thread.start()
            yield
        finally:
            with self._lock:
                self._submitters -= 1
            self._wake.set()

    def add(self, calls: Iterable[Call]) -> None:
        with self._lock:
            for call in calls:
                self._calls[call.future.job.id] = call
                if self._most_at_once:
                    self._held.append(call.future.job.id)

    def futures(self) -> list[Future[Any]]:
        with self._lock:
            return [call.future for call in self._calls.values()]

    def running(self) -> set[int]:
        with self._lock:
            roots = {call.root for call in self._calls.values()}
        if not roots:
            return set()
        with Client.start(self._home) as client:
            return ids_among(client, roots, Criteria(states=(State.RUNNING,)))

    def join(self) -> None:
        """Waits until every job has ended. An interrupt cancels them."""
        try:
            self._idle.wait()
        except BaseException:
            cancel_all(self.futures())
            raise

    def cancel(self, future: Future[Any]) -> None:
        with self._lock:
            self._to_cancel.add(future.job.id)
        self._wake.set()

    def _run(self) -> None:
        client, may_start, news_at = None, True, time.monotonic()
        while (calls := self._calls_or_finish()) is not None:
            began = time.monotonic()
            try:
                if calls:
                    client = client or (Client.start(self._home) if may_start else Client(self._home))
                    if self._poll(client, calls):
                        news_at = time.monotonic()
                        if not self._calls:
                            continue
                pause_s = max(SHORTEST_PAUSE_S, min(PAUSE_SHARE * (began - news_at), LONGEST_PAUSE_S))
            except GpuqError as error:
                if client:
                    may_start = not isinstance(error, Stopped)  # one that was stopped on purpose stays stopped
                    client.socket.close()
                client, pause_s = None, LONGEST_PAUSE_S
            time.sleep(min(PAUSES_A_POLL * (time.monotonic() - began), LONGEST_PAUSE_S))
            if self._wake.wait(max(0, began + pause_s - time.monotonic())):
                news_at = time.monotonic()
        if client:
            client.socket.close()

    def _calls_or_finish(self) -> dict[int, Call] | None:
        self._wake.clear()
        with self._lock:
            if self._calls or self._submitters:
                return dict(self._calls)
            self._files.close()
            self._thread = None
            self._to_cancel.clear()
            _at_work.discard(self)
            self._idle.set()
            return None

    def _poll(self, client: Client, calls: dict[int, Call]) -> bool:
        """Returns whether any job has ended."""
        unended = ids_among(client, {call.root for call in calls.values()}, Criteria(states=OPEN))
        self._send_cancels(client, calls, unended)
        self._release(client, calls, unended)
        settled = False
        for ids in batched(sorted(calls.keys() - unended), MAX_LISTED, strict=False):
            page = client.call(Search(criteria=Criteria(ids=ids), limit=MAX_LISTED), Found)
            jobs = {job.id: job for job in page.jobs}
            for job_id in ids:
                job = jobs.get(job_id)
                if job.ended_at if job else not page.silent_hosts and _has_left_the_history(client, job_id):
                    settled |= self._settle(calls[job_id], job)
        return settled

    def _send_cancels(self, client: Client, calls: dict[int, Call], unended: set[int]) -> None:
        with self._lock:
            wanted = self._to_cancel & unended
        if not wanted:
            return
        by_root = defaultdict(set)
        for job_id in unended & calls.keys():
            by_root[calls[job_id].root].add(job_id)
        # Cancelling a whole sweep is one write, however large it is.
        ids = [any_id for root, own in by_root.items() for any_id in ({root} if own <= wanted else own & wanted)]
        for batch in batched(ids, MAX_IDS, strict=False):
            client.call(Cancel(ids=batch), Message)
        with self._lock:
            self._to_cancel -= wanted & calls.keys()

    def _release(self, client: Client, calls: dict[int, Call], unended: set[int]) -> None:
        """With `max_workers`, jobs are submitted held, so that they are in the queue for all to see."""
        self._released &= unended
        while self._most_at_once and len(self._released) < self._most_at_once and self._held:
            if (job_id := self._held[0]) not in calls and job_id in self._calls:
                return  # submitted since this poll began
            if job_id in calls and not calls[job_id].future.done():
                with suppress(Refused):  # someone else has released or cancelled it
                    client.call(Release(ids=(job_id,)), Message)
                self._released.add(job_id)
            self._held.popleft()

    def _settle(self, call: Call, job: FoundJob | None) -> bool:
        job_id = call.future.job.id
        outcome = self._files.folder / outcome_name(job_id)
        if job and job.elsewhere and job.attempt and not call.future.done() and not outcome.exists():
            call.missed_at = call.missed_at or time.monotonic()
            if time.monotonic() - call.missed_at < NEW_FILE_DELAY_S:
                return False
        call.future.settle(job, outcome)
        self._files.drop([*call.files, outcome.name])
        with self._lock:
            del self._calls[job_id]
            self._to_cancel.discard(job_id)
        return True


def _has_left_the_history(client: Client, job_id: int) -> bool:
    """A job that is passing between two hosts can be missing from a search too."""
    try:
        client.call(Show(id=job_id, brief=True), Shown)
    except Refused:
        return True
    return False


@atexit.register
def _at_exit() -> None:
    """Like Python's own executors, it finishes the calls, unless the program has died of an exception."""
    for tracker in list(_at_work):
        if hasattr(sys, "last_exc"):
            cancel_all(tracker.futures())
        tracker.join()


def _after_fork() -> None:
    while _at_work:
        _at_work.pop()._files.close_descriptors()


os.register_at_fork(after_in_child=_after_fork)
