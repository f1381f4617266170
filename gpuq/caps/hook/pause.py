"""Waits at a safe point for as long as the daemon's order stands, and until the job's room is back.

The daemon writes the order in a file of its own, named by GPUQ_JOB_PAUSE. Each process answers in PID.pause, beside
its memory report. gpuq/caps/pauses.py has the fields of both. Times are on the machine's monotonic clock.

Ranks agree on a step without a collective of their own. Each one's file says which safe point it passed last, and a
rank waits at a point only while no other has passed it. So they gather at the first point that none has passed.
"""

import fcntl
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from . import allowance
from .host_pid import host_pid

LOOK_EVERY_S = 0.05
REPORT_EVERY_S = 1.0
POLL_S = 0.02
ROOM_POLL_S = 0.25
# The other ranks may be in a collective that waits for this one, so this stays far below any collective's timeout.
GATHER_S = 2.0
# Another thread that has made a step this recently may be in the middle of its next.
OTHER_THREAD_S = 600
FILE_BYTES = 4096
# So that a desktop that has grown a little does not keep a job that filled its card from going on.
SLACK_BYTES = 64 * 2**20
# The start of the report, which a rank overwrites at each safe point.
_PASSED = b'{"passed":[%15d,%15d],'
# What a framework of an unforeseen version raises. Not Exception, since a script's signal handler can raise anything.
_FAULTS = (AttributeError, LookupError, RuntimeError, TypeError)


class Pool:
    """What a framework must tell and do. Sizes are in bytes, by GPU UUID."""

    def on_gpu(self) -> bool:
        raise NotImplementedError

    def in_backward(self) -> bool:
        raise NotImplementedError

    def ranks(self) -> "tuple[int, int]":
        """This process's rank, and how many there are."""
        raise NotImplementedError

    def capturing(self) -> bool:
        """Whether a CUDA graph is being captured, which a wait for the GPU or a free would break."""
        raise NotImplementedError

    def kept(self) -> "dict[str, int]":
        """What it would still hold after `give_back`."""
        raise NotImplementedError

    def give_back(self) -> "dict[str, int]":
        """Waits for the GPU, frees its cache, and returns how much must be free before it goes on."""
        raise NotImplementedError

    def confine(self) -> None:
        """From now on it takes no more than it holds."""
        raise NotImplementedError


class Pauser:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._steps = self._batches = 0  # the batches are those since the last step
        self._thread = threading.main_thread().ident
        self._has_stepped = False
        self._look_at = self._report_at = 0.0
        self._file: Any = None
        self._skipped_step = -1
        self._ending = False

    def after_step(self) -> None:
        if self._pool.in_backward():  # an optimizer for each parameter
            return
        if threading.get_ident() != self._thread:
            self._thread = threading.get_ident()
            if self._has_stepped:
                self._look_at = time.monotonic() + OTHER_THREAD_S
        self._has_stepped = True
        self._steps += 1
        self._batches = 0
        self._reach()

    def before_batch(self) -> None:
        # Another thread, or a process that only reads data, may be feeding the one that has to reach a safe point.
        if threading.get_ident() == self._thread and (self._has_stepped or self._pool.on_gpu()):
            self._batches += 1
            self._reach()

    def _reach(self) -> None:
        if time.monotonic() >= self._look_at:
            self._look()
        if self._file and self._file.ranks > 1:
            self._file.note_passed(self._steps, self._batches)

    def _look(self) -> None:
        now = time.monotonic()
        self._look_at = now + LOOK_EVERY_S
        # Read each time, since `gpuq.reserve` sets and removes it in a running process.
        path = os.environ.get("GPUQ_JOB_PAUSE")
        if not path or self._ending:
            return
        ordered = _stands(_read(path))
        if ordered:
            self._look_at = now
        if (ordered or now >= self._report_at) and self._report(now) and ordered and self._steps != self._skipped_step:
            self._pause(path)

    def _report(self, now: float) -> bool:
        """Returns whether the process could wait here, and has said so."""
        self._report_at = now + REPORT_EVERY_S
        with suppress(OSError, *_FAULTS):
            if self._pool.capturing():
                return False
            path = os.path.join(os.environ["GPUQ_JOB_PEAKS"], f"{host_pid()}.pause")
            if not self._file or self._file.path != path:
                self._file = _ReportFile(path)
            rank, ranks = self._pool.ranks()
            group = f"{ranks}:{os.environ.get('MASTER_PORT', '')[:5]}" if ranks > 1 else None
            return bool(self._file.write(seen_s=now, kept=self._pool.kept(), rank=rank, ranks=ranks, group=group))
        return False

    def _pause(self, path: str) -> None:
        file, here = self._file, [self._steps, self._batches]
        try:
            file.write(waits_at=here)
            if self._gather(path, here, "waits_at") and self._stop() and self._gather(path, here, "stopped"):
                self._wait(path, here)
        finally:
            file.write(waits_at=None, stopped=False, needs={}, woke_s=time.monotonic())

    def _stop(self) -> bool:
        with suppress(*_FAULTS):
            return bool(self._file.write(needs=self._pool.give_back(), stopped=True))
        return False

    def _gather(self, path: str, here: "list[int]", stage: str) -> bool:
        """Returns whether every rank has reached that stage at this safe point."""
        file, deadline = self._file, time.monotonic() + GATHER_S
        while file.ranks > 1:
            peers = file.peers()
            if any(peer["passed"] >= here for peer in peers):
                return False
            if sum(peer["waits_at"] == here and bool(peer[stage]) for peer in peers) == file.ranks - 1:
                break
            if time.monotonic() > deadline or not _stands(_read(path)):
                self._skipped_step = self._steps  # as when one rank evaluates alone, and would wait at every batch
                return False
            time.sleep(POLL_S / 4)
        return True

    def _wait(self, path: str, here: "list[int]") -> None:
        file, began, room = self._file, time.monotonic(), _Room()
        self._say(_read(path).get("note", "paused"))
        with _Termination() as termination:
            while True:
                order = _read(path)
                self._ending = termination.received or bool(order.get("ending"))
                if self._ending or any(peer["passed"] >= here for peer in file.peers()):
                    # It must go on now, and may write a checkpoint, but must not take what is another's.
                    if order.get("lent") or (self._ending and not room.is_back(file)):
                        with suppress(*_FAULTS):
                            self._pool.confine()
                    break
                if _stands(order):
                    time.sleep(POLL_S)
                elif not room.is_back(file):
                    time.sleep(ROOM_POLL_S)
                else:
                    # The daemon gives an order and then reads the reports, so in this order one sees the other.
                    file.write(stopped=False, woke_s=time.monotonic())
                    if not _stands(_read(path)):
                        break
                    file.write(stopped=True)
        self._say(f"going on after {time.monotonic() - began:.0f}s")

    def _say(self, text: str) -> None:
        if self._file.fields["rank"] == 0:
            with suppress(OSError, ValueError, AttributeError):
                bars = getattr(getattr(sys.modules.get("tqdm"), "tqdm", None), "_instances", None)
                sys.stderr.write(f"\ngpuq: {text}\n" if bars else f"gpuq: {text}\n")  # a bar leaves its line open
                sys.stderr.flush()


class _ReportFile:
    def __init__(self, path: str) -> None:
        self.path, self.ranks = path, 1
        self.fields: dict[str, Any] = {"waits_at": None, "stopped": False, "needs": {}}
        self._pid = os.getpid()
        self._passed = _PASSED % (0, 0)
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644)
        # The lock ends with the process, and so tells the others that it lives, even from another container.
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._descriptor)
            raise

    def write(self, **changes: Any) -> bool:
        self.fields.update(changes)
        self.ranks = self.fields["ranks"]
        return self._overwrite((self._passed + json.dumps(self.fields)[1:].encode()).ljust(FILE_BYTES))

    def note_passed(self, steps: int, batches: int) -> None:
        self._passed = _PASSED % (steps, batches)
        self._overwrite(self._passed)

    def _overwrite(self, text: bytes) -> bool:
        try:
            return os.getpid() == self._pid and os.pwrite(self._descriptor, text, 0) == len(text)
        except OSError:
            return False

    def others(self) -> "list[dict[str, Any]]":
        """The reports of the job's other living processes."""
        folder, reports = os.path.dirname(self.path), []
        with suppress(OSError):
            for path in (os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".pause")):
                if path != self.path and _is_locked(path):
                    reports.append(_read(path))
        return [report for report in reports if report]

    def peers(self) -> "list[dict[str, Any]]":
        group = self.fields["group"]
        return [report for report in self.others() if report["group"] == group] if group else []


class _Room:
    """Asks the driver itself, since the daemon may be dead, or its last reading older than an outsider."""

    def __init__(self) -> None:
        self._nvml: Any = None

    def is_back(self, file: _ReportFile) -> bool:
        """A driver that does not answer must not keep the job paused for good."""
        needs = [file.fields["needs"], *(report["needs"] for report in file.others())]
        with suppress(OSError, AttributeError, ImportError):
            from .nvml import Nvml

            self._nvml = self._nvml or Nvml()
            # On every GPU of the job, since one rank that goes on takes the others with it.
            uuids = {uuid for need in needs for uuid in need}
            wanted = {uuid: sum(need.get(uuid, 0) for need in needs) for uuid in uuids}
            return all(
                self._nvml.free_bytes(uuid) >= self._within_allowance(file, uuid, wanted[uuid]) for uuid in uuids
            )
        return True

    def _within_allowance(self, file: _ReportFile, uuid: str, wanted: int) -> int:
        """A cache that a `--mem auto` job had beyond its promise may be a neighbour's by now, for good."""
        allowed, folder = allowance.read().get(uuid), os.path.dirname(file.path)
        if allowed:
            with suppress(OSError, AttributeError):
                sizes = self._nvml.bytes_by_pid(uuid).items()
                held = sum(size for pid, size in sizes if os.path.exists(os.path.join(folder, f"{pid}.json")))
                return int(min(wanted, allowed - held - SLACK_BYTES))
        return wanted


class _Termination:
    """Notices a SIGTERM that the script handles: a handler that only sets a flag needs the loop to go on."""

    def __init__(self) -> None:
        self.received = False
        self._handler: Any = signal.getsignal(signal.SIGTERM)

    def __enter__(self) -> "_Termination":
        if callable(self._handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self._handler)

    def _handle(self, number: int, frame: Any) -> None:
        self.received = True
        self._handler(number, frame)


def _is_locked(path: str) -> bool:
    with open(path, "rb", 0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def _stands(order: "dict[str, Any]") -> bool:
    return bool(time.monotonic() < order.get("until_s", 0))


def _read(path: str) -> "dict[str, Any]":
    try:
        with open(path, "rb", 0) as file:
            return dict(json.loads(file.read(FILE_BYTES).decode()))
    except (OSError, ValueError):
        return {}
