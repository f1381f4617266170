"""Measures this process's GPU memory about once a second, and keeps the figures in a file named for its pid.

The figures therefore survive a kill. gpuq/caps/peaks.py reads the file, and so do the job's other processes.
"""

import _thread
import atexit
import json
import os
import sys
import time
from collections import namedtuple
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import allowance
from .budget import Budget, Process
from .card_guard import visible_uuids
from .host_pid import host_pid

# One allocator's bytes on one GPU. `peak_pool` and `pool` are None if the framework does not tell. `needed` is the
# pool that its tensors have called for, and `certain` is the same without what may turn out to be a trial of cuDNN's.
Memory = namedtuple("Memory", "peak_tensors peak_pool pool needed certain")
# `read` gives a Memory by CUDA's number for each GPU. `set_limit`, where the cap can change, takes that number,
# the limit in bytes or None to keep it, and whether to give back the cache.
Allocator = namedtuple("Allocator", "read capped set_limit")

FIRST_PAUSE_S = 0.02
LONGEST_PAUSE_S = 1.0
# A new neighbour's start waits until this process has followed its allowance.
ALLOWANCE_POLL_S = 0.05
# A pool this much larger than what is needed is left alone, so that no job is cut down to its bare need.
MARGIN = 1.1
# Each write is padded to this size and overwrites the last, so a reader never finds the file empty or half written.
FILE_BYTES = 8192
ERROR_CHARACTERS = 250

_reporters: "dict[int, _Reporter]" = {}  # by pid, since a forked child needs its own


def add(
    framework: str,
    read: "Callable[[], dict[int, Memory]] | None",
    capped: bool,
    set_limit: "Callable[[int, int | None, bool], None] | None" = None,
) -> None:
    """Passing `read` starts a thread, so wait until the framework is on the GPU, when forking is unsafe anyway."""
    if os.getpid() not in _reporters:
        _reporters[os.getpid()] = _Reporter()
    _reporters[os.getpid()].add(framework, Allocator(read, capped, set_limit))


def write() -> None:
    if os.getpid() in _reporters:
        _reporters[os.getpid()].write()


def first_limit(device: int) -> int:
    """What a framework whose cap can change may allocate until its context is measured, or 0 for any size."""
    if "GPUQ_JOB_ALLOWANCE" in os.environ:
        allowed = allowance.read().get(visible_uuids()[device])
        if allowed:
            return max(allowed - int(os.environ["GPUQ_JOB_CONTEXT_MIB"]) * 2**20, allowed // 2)
    return int(os.environ.get("GPUQ_JOB_CAP_MIB", 0)) * 2**20


def note_failure(device: int, tried: int, live: int, pool: int, limit: str) -> None:
    """Records an allocation that failed. `limit` is what it met: the "cap", the "card" or the "script"'s own."""
    reporter = _reporters[os.getpid()]
    where = {"gpu": visible_uuids()[device], "at_s": time.monotonic()}
    reporter.failures[device] = dict(where, tried=tried, live=live, pool=pool, limit=limit)
    reporter.write()


def forget_failure(device: int) -> None:
    _reporters[os.getpid()].failures.pop(device, None)


def finish() -> None:
    """The last write, for a process that ends or outlives its reservation."""
    if os.getpid() in _reporters:
        _reporters[os.getpid()].write(last=True)
        del _reporters[os.getpid()]


class _Reporter:
    def __init__(self) -> None:
        self._folder = os.environ["GPUQ_JOB_PEAKS"]
        self._reserved = int(os.environ.get("GPUQ_JOB_MEM_MIB", 0)) * 2**20
        self._allocators: dict[str, Allocator] = {}
        self._budgets: dict[str, Budget] = {}
        self._allowed: dict[str, int] = {}  # by GPU, the allowance as it was last read
        self.failures: dict[int, dict[str, Any]] = {}
        self._uuids: list[str] = []
        self._nvml: Any = None
        self._record: dict[str, Any] = {"first_s": time.monotonic()}
        self._record.update((kind, {}) for kind in ("tensors", "pool", "context", "needed", "cache", "allowance"))
        self._most_tensors = 0
        self._lock = _thread.allocate_lock()
        self._thread: int | None = None
        self._finished = False
        self._pause_s = FIRST_PAUSE_S
        with suppress(OSError):  # an earlier process of the job had this pid
            os.rename(self._path(host_pid()), self._path(f"{host_pid()}-{self._record['first_s']}"))

    def add(self, framework: str, allocator: Allocator) -> None:
        self._allocators[framework] = allocator
        if allocator.read:
            self._record.setdefault("framework", framework)
        if allocator.capped and allocator.set_limit:
            self._allowed = allowance.read()
            self._record["allowance"] = dict(self._allowed)
        if allocator.read and self._thread is None:
            self._uuids = visible_uuids()
            with suppress(Exception):
                from .nvml import Nvml  # some Pythons are built without ctypes

                self._nvml = Nvml()
            atexit.register(finish)
            if "multiprocessing.util" in sys.modules:  # its forked children skip atexit
                sys.modules["multiprocessing.util"].Finalize(None, finish, exitpriority=0)
            self._start_thread()
        self.write()

    def _start_thread(self) -> None:
        """Not threading.Thread: some scripts join every thread that they can list."""
        starting = _thread.allocate_lock()
        starting.acquire()
        self._thread = _thread.start_new_thread(self._keep_writing, (starting.release,))
        # Python before 3.12 crashes if it shuts down before a new thread has begun to run.
        starting.acquire()

    def write(self, last: bool = False) -> None:
        if not self._lock.acquire(timeout=LONGEST_PAUSE_S):
            return
        try:
            if not self._finished:
                with suppress(Exception):
                    self._update(last)
                with suppress(Exception):
                    self._note_error(getattr(sys, "last_value", None) if last else None)
                if last:
                    self._record.update(cache={}, allowance={})
                with suppress(OSError):
                    self._save()
            # A thread inside a framework's C++ when Python shuts down aborts the process.
            self._finished |= last
        finally:
            self._lock.release()

    def _keep_writing(self, started: "Callable[[], None]") -> None:
        started()
        while not self._finished:
            self._pause()
            self._pause_s = min(1.25 * self._pause_s, LONGEST_PAUSE_S)
            self.write()

    def _pause(self) -> None:
        """Ends early if the allowance changes."""
        until_s = time.monotonic() + self._pause_s
        while self._allowed and time.monotonic() + ALLOWANCE_POLL_S < until_s:
            time.sleep(ALLOWANCE_POLL_S)
            if self._reread_allowance():
                return
        time.sleep(max(0, until_s - time.monotonic()))
        if self._allowed:
            self._reread_allowance()

    def _reread_allowance(self) -> bool:
        before, self._allowed = self._allowed, allowance.read() or self._allowed
        if any(size < before.get(uuid, 0) for uuid, size in self._allowed.items()):
            self._pause_s = FIRST_PAUSE_S  # the cache may be in use at the first try
        return self._allowed != before

    def _update(self, last: bool) -> None:
        before = self._read_allocators()
        listed = [self._list_processes(uuid) for uuid in self._uuids]
        memories = self._read_allocators()
        for device, uuid in enumerate(self._uuids):
            here = memories.get(device, {})
            self._note_peaks(uuid, here, last)
            pools = [memory.pool for memory in here.values()]
            # The driver's figure and the pool's can be compared only if the pool did not change in between.
            steady = pools == [memory.pool for memory in before.get(device, {}).values()] and None not in pools
            # Some drivers give a container its own pids.
            held = listed[device].get(host_pid()) or listed[device].get(os.getpid(), 0)
            context = held - sum(filter(None, pools))
            if steady and context > 0:
                self._note_context(uuid, context)
                self._set_limits(device, here, context, listed[device])
            elif steady and self._allowed:
                # It has no context there yet, or the driver does not tell its size.
                self._set_limits(device, here, int(os.environ["GPUQ_JOB_CONTEXT_MIB"]) * 2**20, listed[device])

    def _read_allocators(self) -> "dict[int, dict[str, Memory]]":
        memories: dict[int, dict[str, Memory]] = {}
        for framework, allocator in list(self._allocators.items()):
            for device, memory in allocator.read().items() if allocator.read else ():
                memories.setdefault(device, {})[framework] = memory
        return memories

    def _list_processes(self, uuid: str) -> "dict[int, int]":
        with suppress(OSError, AttributeError):
            return dict(self._nvml.bytes_by_pid(uuid)) if self._nvml else {}
        return {}

    def _note_peaks(self, uuid: str, memories: "dict[str, Memory]", last: bool) -> None:
        for framework, memory in memories.items():
            if memory.peak_tensors > self._most_tensors:
                self._most_tensors, self._record["framework"] = memory.peak_tensors, framework
        pools = [memory.peak_pool for memory in memories.values()]
        sizes = {
            "tensors": sum(memory.peak_tensors for memory in memories.values()),
            "pool": 0 if None in pools else sum(pools),
            "needed": sum(max(memory.certain, memory.needed * last) for memory in memories.values()),
        }
        for kind, size in sizes.items():
            if size > self._record[kind].get(uuid, 0):  # scripts reset the framework's own peak
                self._record[kind][uuid] = size
        if self._allowed and memories:
            held = sum(memory.pool or 0 for memory in memories.values())
            self._record["cache"][uuid] = max(0, held - int(self._needed(uuid, memories) * MARGIN))

    def _needed(self, uuid: str, memories: "dict[str, Memory]") -> int:
        return int(max(self._record["needed"].get(uuid, 0), sum(memory.needed for memory in memories.values())))

    def _note_context(self, uuid: str, context: int) -> None:
        if uuid not in self._record["context"]:
            self._pause_s = FIRST_PAUSE_S  # a new context goes on growing as libraries load their kernels
        self._record["context"][uuid] = context

    def _set_limits(self, device: int, memories: "dict[str, Memory]", context: int, listed: "dict[int, int]") -> None:
        uuid = self._uuids[device]
        obeyed, allowed = self._record["allowance"].get(uuid, self._reserved), self._allowed.get(uuid, self._reserved)
        # Setting a limit changes the calling thread's current GPU, so the script's own threads never do it.
        if not allowed or _thread.get_ident() != self._thread:
            return
        for framework, allocator in list(self._allocators.items()):
            if not allocator.set_limit or not (framework in memories or allowed != obeyed):
                continue
            pool = memories[framework].pool if framework in memories else 0
            # Another framework's pool counts as context, since this framework cannot use that memory either.
            outside = context + sum(other.pool for other in memories.values()) - pool
            own = Process(outside, self._needed(uuid, memories), pool)
            processes = [own, *self._others(uuid, listed)]
            if allowed < obeyed and sum(each.context + max(each.pool, each.need) for each in processes) > allowed:
                # A cap below the pool could fail the next allocation, so the cache goes first.
                allocator.set_limit(device, None, bool(pool))
                continue
            if allowed != obeyed or uuid not in self._budgets:
                self._budgets[uuid] = Budget(allowed)
            allocator.set_limit(device, *self._budgets[uuid].decide(own, processes[1:], time.monotonic()))
            if uuid in self._allowed:
                self._record["allowance"][uuid] = allowed

    def _others(self, uuid: str, listed: "dict[int, int]") -> "list[Process]":
        """The job's other processes on that GPU. A process of another job has no file in this folder."""
        others = []
        for pid in listed.keys() - {host_pid()}:
            with suppress(OSError, ValueError, KeyError), open(self._path(pid), "rb") as file:
                record = json.loads(file.read(FILE_BYTES).decode())
                context, need = record["context"][uuid], record["needed"].get(uuid, 0)
                others.append(Process(context, need, max(0, listed[pid] - context)))
        return others

    def _note_error(self, error: "BaseException | None") -> None:
        """Records the exception that ended the process, since `gpuq run` has no log to search for it."""
        if error is not None:
            self._record["error"] = f"{type(error).__module__}.{type(error).__name__}: {error}"[:ERROR_CHARACTERS]

    def _save(self) -> None:
        failures = list(self.failures.values())
        self._record["failure"] = failures[-1] if failures else None
        self._record["last_s"] = time.monotonic()
        self._record["capped"] = all(allocator.capped for allocator in list(self._allocators.values()))
        descriptor = os.open(self._path(host_pid()), os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644)
        try:
            os.write(descriptor, json.dumps(self._record, separators=(",", ":")).ljust(FILE_BYTES).encode())
        finally:
            os.close(descriptor)

    def _path(self, name: object) -> str:
        return os.path.join(self._folder, f"{name}.json")
