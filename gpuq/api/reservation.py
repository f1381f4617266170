"""A GPU for the running process, such as a notebook's kernel."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import Self, Unpack

from gpuq.api.arguments import ReserveOptions, parse_options
from gpuq.caps import in_process
from gpuq.client.attachment import Attachment
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.models.spec import Use
from gpuq.protocol import Submit
from gpuq.submission.command import capture
from gpuq.text import name_gpus

# A process has one environment, and so one reservation at a time. The key is the pid, so that a fork starts afresh.
_locks: dict[int, threading.Lock] = {}


class Reservation:
    """Held until `release`, the end of its `with` block, or the end of the process."""

    def __init__(self, attachment: Attachment) -> None:
        self.id = attachment.id
        self.gpus = attachment.gpus
        self._attachment = attachment
        self._released = threading.Lock()  # the first call of `release` takes it, for good
        self._pid = os.getpid()
        self._undo = in_process.apply(attachment.environment)
        atexit.register(self._release_quietly)

    def release(self) -> None:
        """Memory that the process still holds counts from then on as use outside the queue."""
        # A forked child shares this object, and not the reservation.
        if os.getpid() == self._pid and self._released.acquire(blocking=False):
            atexit.unregister(self._release_quietly)
            try:
                self._undo()
                self._attachment.detach()
            finally:
                _locks[self._pid].release()

    def _release_quietly(self) -> None:
        with suppress(GpuqError):
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"<gpuq job {self.id}: {'released' if self._released.locked() else name_gpus(self.gpus)}>"


def reserve(mem: str | None = None, *, wait: bool = True, **options: Unpack[ReserveOptions]) -> Reservation:
    """Waits for a place in the queue, then gives this process the GPUs and caps that a job would get.

    Call it before the first use of CUDA. With `wait=False` it raises NoRoom instead of waiting.
    """
    if "ipykernel" in sys.modules:
        options["name"] = options.get("name") or "notebook"
    spec = parse_options(Use.RESERVE, {"mem": mem, **options})
    if spec.mem == "auto":
        raise Refused('A running process cannot be started again with more memory: give a size, such as mem="4G".')
    if held := os.environ.get("GPUQ_JOB_ID"):
        raise Refused(f"This process already runs as job {held}: use its GPUs, or release that reservation first.")
    if in_process.cuda_is_initialised():
        raise Refused(
            "CUDA has already chosen this process's GPUs: restart the kernel, and call gpuq.reserve before using one."
        )
    command = capture(sys.orig_argv or ["python"], None, Home.find()).but(attached="process")
    lock = _locks.setdefault(os.getpid(), threading.Lock())
    if not lock.acquire(blocking=False):
        raise Refused("Another thread has called gpuq.reserve: share its reservation, or use a process for each.")
    try:
        return Reservation(Attachment(Submit.from_spec(spec, command, environment={}), wait, _say_why))
    except BaseException:
        lock.release()
        raise


def _say_why(job_id: int, why: str) -> None:
    print(f"gpuq: job {job_id} waits: {why}", file=sys.stderr, flush=True)
