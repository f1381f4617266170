"""`gpuq.Executor`: each call of a function is a job."""

import concurrent.futures
import errno
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, islice
from types import TracebackType
from typing import Any, Unpack

from gpuq.api.arguments import parse_environment, parse_folder, parse_options, refusing_invalid
from gpuq.api.calls import gpuq_call
from gpuq.api.calls.files import Arguments, CallFiles, CallPickler
from gpuq.api.calls.future import Future, cancel_all
from gpuq.api.calls.tracker import Call, Tracker
from gpuq.api.calls.words import argument_words, names_of
from gpuq.api.jobs import Job, Options
from gpuq.client.connection import Client, ask
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.found import Found
from gpuq.models.request import Grid
from gpuq.models.spec import Use
from gpuq.protocol import Search, Submit, Submitted
from gpuq.submission.command import capture, current_environment

# The jobs of a `map` are queued as sweeps of this many, which keeps each request far below the daemon's limit.
SWEEP_SIZE = 5000
_ONLY_FOR_COMMANDS = ("output", "snapshot", "notify", "hold")


class Executor(concurrent.futures.Executor):
    """Runs each call as a job, in this interpreter, folder and environment. It takes the options of `gpuq.submit`."""

    def __init__(self, max_workers: int | None = None, **options: Unpack[Options]) -> None:
        if max_workers is not None and not (isinstance(max_workers, int) and max_workers > 0):
            raise Refused(f"max_workers={max_workers!r} is not a number of jobs: give 1 or more, or leave it out.")
        if given := [name for name in _ONLY_FOR_COMMANDS if options.get(name)]:
            raise Refused(f"An executor has no option {given[0]}: leave it out, or use gpuq.submit.")
        self._spec = parse_options(Use.PYTHON, options, also=("env", "cwd")).but(hold=bool(max_workers))
        self._folder = parse_folder(options["cwd"]) if options.get("cwd") else None
        self._variables = parse_environment(options.get("env")) | ({"PWD": self._folder} if self._folder else {})
        self._home, self._pid = Home.find(), os.getpid()
        self._files = CallFiles(self._home)
        self._tracker = Tracker(self._home, self._files, max_workers)
        self._is_shut_down = self._daemon_is_checked = False

    def submit[**P, Result](self, fn: Callable[P, Result], /, *args: P.args, **kwargs: P.kwargs) -> Future[Result]:
        """Returns once the job is queued. The future's `job` is its `gpuq.Job`."""
        return self._queue(fn, [[(args, kwargs)]], is_chunk=False)[0]

    def map[Result](
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[Result]:
        """Queues the calls as a sweep, with `chunksize` calls in each job. Leaving it early cancels the rest."""
        for name, size in {"chunksize": chunksize, "buffersize": 1 if buffersize is None else buffersize}.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a whole number from 1 up")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        calls: Iterator[Arguments] = ((args, {}) for args in zip(*iterables, strict=False))
        chunks = batched(calls, chunksize, strict=False)
        futures = deque(self._queue(fn, islice(chunks, buffersize), is_chunk=True))

        def results() -> Generator[Result]:
            try:
                while futures:
                    done = futures[0].result(None if timeout is None else deadline - time.monotonic())
                    futures.popleft()
                    if buffersize and (chunk := next(chunks, None)):
                        futures.extend(self._queue(fn, [chunk], is_chunk=True))
                    yield from done
            finally:
                cancel_all(futures)

        return results()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the calls that have not started. An interrupt while it waits cancels them all."""
        self._is_shut_down = True
        if os.getpid() != self._pid:
            return
        if cancel_futures:
            running = self._tracker.running()
            cancel_all([future for future in self._tracker.futures() if future.job.id not in running])
        if wait:
            self._tracker.join()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """One call's exception must not cost the others their work, so only an interrupt or an exit cancels them."""
        if error and not isinstance(error, Exception) and os.getpid() == self._pid:
            cancel_all(self._tracker.futures())
        self.shutdown()

    def _queue(self, fn: Callable[..., Any], jobs: Iterable[Sequence[Arguments]], is_chunk: bool) -> list[Future[Any]]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if os.getpid() != self._pid:
            raise Refused("This executor belongs to the process that made it: make a new one after a fork.")
        if not callable(fn):
            raise TypeError(f"{type(fn).__name__!r} object is not callable: for a command, use gpuq.submit")
        self._check_daemon()
        pickler, (name, function_word), futures = CallPickler(fn), names_of(fn), list[Future[Any]]()
        unsent: list[tuple[Call, tuple[str, ...]]] = []
        with self._refusing_full_disk(), self._tracker.submitting():
            function_file = self._files.add(pickler.function)
            try:
                for calls in jobs:
                    files = self._files.add(pickler.arguments(calls)), self._files.share(function_file)
                    words = function_word, function_file, files[0], *argument_words(fn, *calls[0])
                    argv = sys.executable, "-P", gpuq_call.__file__, *words
                    unsent.append((Call(Future(self._tracker.cancel, is_chunk), files), argv))
                    if len(unsent) == SWEEP_SIZE:
                        self._send(name, unsent, futures)
                if unsent:
                    self._send(name, unsent, futures)
            except BaseException:
                cancel_all(futures)
                raise
            finally:
                self._files.drop([function_file, *(file for call, _ in unsent for file in call.files)])
        return futures

    def _check_daemon(self) -> None:
        """A daemon from before an upgrade would run the jobs, and then be unable to tell of them."""
        if not self._daemon_is_checked:
            with Client.start(self._home) as client:
                client.call(Search(limit=0, before=1, ids_only=True), Found)
            self._daemon_is_checked = True

    @contextmanager
    def _refusing_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            raise Refused(
                f"No call can be saved in {self._files.folder} ({error.strerror}): make room there."
            ) from None

    def _send(self, name: str, unsent: list[tuple[Call, tuple[str, ...]]], futures: list[Future[Any]]) -> None:
        """Moves the calls from `unsent` to `futures`."""
        commands = tuple(argv for _, argv in unsent)
        environment = current_environment() | self._variables | {gpuq_call.FOLDER_VARIABLE: str(self._files.folder)}
        with refusing_invalid():
            command = capture(commands[0], None, self._home, self._folder)
            request = Submit.from_spec(self._spec.but(name=self._spec.name or name), command, environment)
            request = request.but(grid=Grid(commands=commands) if len(commands) > 1 else None)

        def send() -> None:
            root = ask(request, Submitted, self._home).id
            assert root
            calls = [call for call, _ in unsent]
            for job_id, call in enumerate(calls, root + bool(request.grid)):
                call.future.job, call.root = Job(job_id), root
            self._tracker.add(calls)
            futures.extend(call.future for call in calls)
            unsent.clear()
            self._files.note_submitted(root)

        _uninterrupted(send)


def _uninterrupted(task: Callable[[], None]) -> None:
    """Ctrl-C between a request and its answer would leave a job whose id nobody knows. Other threads never get it."""
    if threading.current_thread() is not threading.main_thread():
        task()
        return
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(task).result()
