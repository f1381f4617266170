"""The future of one job, and how its end becomes a result or an exception."""

import concurrent.futures
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuq.api.jobs import Job
from gpuq.errors import JobFailed, OutOfMemory
from gpuq.models.found import FoundJob
from gpuq.models.states import Reason, State

_MEMORY = (Reason.OUT_OF_MEMORY, Reason.OVER_RESERVATION, Reason.CROWDED_OUT, Reason.OUT_OF_RAM)


class RemoteTraceback(Exception):
    """The `__cause__` of a call's exception, so that Python prints where in the job it was raised."""


class Future[Result](concurrent.futures.Future[Result]):
    """It stays pending while its job runs, since a running future could not be cancelled."""

    job: Job

    def __init__(self, on_cancel: Callable[[Future[Any]], None], is_chunk: bool) -> None:
        super().__init__()
        self._on_cancel, self._is_chunk, self._told_waiters = on_cancel, is_chunk, False

    def cancel(self) -> bool:
        """Cancels its job, even one that is running."""
        if not super().cancel():
            return False
        with self._condition:
            is_first, self._told_waiters = not self._told_waiters, True
        if is_first:
            self._on_cancel(self)
            self.set_running_or_notify_cancel()  # for `wait` and `as_completed`
        return True

    def running(self) -> bool:
        return not self.done() and self.job.info().state is State.RUNNING

    def settle(self, job: FoundJob | None, outcome: Path) -> None:
        """`job` is None if it has already left the history."""
        if job and job.state is State.CANCELLED:
            self.cancel()
        if self.done():
            return
        value, error = self._read(job, outcome)
        with suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
            if error is None:
                self.set_result(value if self._is_chunk else value[0])
            else:
                self.set_exception(error)

    def _read(self, job: FoundJob | None, outcome: Path) -> tuple[Any, BaseException | None]:
        failure, value, problem = None, None, None
        try:
            with outcome.open("rb") as file:
                failure = pickle.load(file)
                if not job or job.reason in (None, Reason.ERROR):
                    value = pickle.load(file)
        except BaseException as error:  # unpickling runs the user's code, which must not end the tracker's thread
            problem = error
        if not failure and not problem and (not job or job.state is State.SUCCEEDED):
            return value, None
        raised = value if failure and isinstance(value, BaseException) else self._error(job, failure, problem)
        if failure:
            raised.__cause__ = RemoteTraceback(f"in job {self.job.id}\n\n{failure.rstrip()}")
        elif not isinstance(problem, FileNotFoundError):
            raised.__cause__ = problem
        return None, raised

    def _error(self, job: FoundJob | None, failure: str | None, problem: BaseException | None) -> JobFailed:
        # A call is made again from Python, since its files go when its job ends.
        message = re.sub(r"[:;] (try|run) `gpuq rerun [^`]*`", "", str(job and job.message))
        if job and job.reason in _MEMORY:
            return OutOfMemory(f"Job {job.id} {message}.", job.id, job.reason)
        if failure and (not job or job.reason is Reason.ERROR):
            cause = f"raised {failure.splitlines()[-1][:200]!r}, which cannot be pickled"
        elif job and job.state is State.FAILED:
            cause = f"failed ({message})"
        elif isinstance(problem, FileNotFoundError):
            cause = "ended without returning"
        else:
            cause = f"returned something that cannot be unpickled here ({problem!r})"
        job_id = self.job.id
        return JobFailed(f"Job {job_id} {cause}: see `gpuq logs {job_id}`.", job_id, job.reason if job else None)


def cancel_all(futures: Sequence[Future[Any]]) -> None:
    """The last go first, or they would start in the room that the others leave."""
    for future in reversed(futures):
        future.cancel()
