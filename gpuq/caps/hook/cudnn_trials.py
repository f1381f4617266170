"""Tells PyTorch's live tensors from the workspaces that cudnn.benchmark tries, which it counts among them.

After each trial PyTorch empties its cache from C++. So a pool that has shrunk, while the benchmark is on and with no
call of empty_cache, shows a trial. PyTorch's peaks are then reset, and the script goes on seeing the earlier ones.
"""

import _thread
import time
from typing import Any

from .budget import with_slack
from .patching import after, before

# A trial that is still running looks like tensors, so a size counts only once it has lasted this long.
LONGEST_TRIAL_S = 1.0


class Trials:
    def __init__(self, torch: Any) -> None:
        """Comes before the other patches, so that its own resets pass them by."""
        self._torch = torch
        self._stats: Any = getattr(torch._C, "_cuda_memoryStats", None)
        self._reset: Any = getattr(torch._C, "_cuda_resetPeakMemoryStats", None)
        self._lock = _thread.allocate_lock()
        self._freed: dict[int, int] = {}  # by GPU, all that the pool had given back at the last look
        self._hidden: dict[int, Any] = {}  # the statistics from before the resets
        self._rising: dict[int, tuple[int, float]] = {}  # the least size since that time
        self._certain: dict[int, int] = {}
        self._shows_hidden = False
        before(torch._C, "_cuda_emptyCache", self._settle)
        after(torch._C, "_cuda_emptyCache", self._after_emptying)
        for reset in "_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats":
            before(torch._C, reset, self._settle)
            after(torch._C, reset, self._forget)

    @property
    def possible(self) -> bool:
        return bool(self._stats and self._reset and (self._shows_hidden or self._torch._C._get_cudnn_benchmark()))

    def measure(self, device: int) -> "tuple[int, int]":
        """The pool that has been needed since the last trial, and the largest so far that was certainly no trial."""
        with self._lock:
            size, now_s = self._since_last_trial(device), time.monotonic()
            least, since_s = self._rising.get(device, (size, now_s))
            least = min(least, size)
            if now_s - since_s >= LONGEST_TRIAL_S:
                self._certain[device] = max(self._certain.get(device, 0), least)
                least, since_s = size, now_s
            self._rising[device] = least, since_s
            return size, self._certain.get(device, 0)

    def _since_last_trial(self, device: int) -> int:
        stats = self._stats(device)
        tensors, pool = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        tried, self._freed[device] = pool["freed"] > self._freed.get(device, 0), pool["freed"]
        if not tried:
            return with_slack(tensors["peak"], pool["peak"])
        self._hide(device, stats)
        self._reset(device)
        return with_slack(tensors["peak"], pool["current"])

    def _settle(self, *_: object) -> None:
        """The script is about to do away with the evidence, and so is not in a trial now."""
        with self._lock:
            for device in list(self._freed):
                self._certain[device] = max(self._certain.get(device, 0), self._since_last_trial(device))

    def _hide(self, device: int, stats: Any) -> None:
        _raise_peaks(stats, self._hidden.get(device))
        self._hidden[device] = stats
        if not self._shows_hidden:
            self._shows_hidden = True
            for name in "_cuda_memoryStats", "_accelerator_getDeviceStats":
                after(self._torch._C, name, lambda shown, device: _raise_peaks(shown, self._hidden.get(device)))

    def _forget(self, _: None, device: int) -> None:
        self._hidden.pop(device, None)

    def _after_emptying(self, _: None) -> None:
        for device in list(self._freed):
            self._freed[device] = self._stats(device)["reserved_bytes"]["all"]["freed"]


def _raise_peaks(stats: Any, earlier: Any) -> None:
    if isinstance(stats, dict) and isinstance(earlier, dict):
        for key in stats.keys() & earlier.keys():
            if key == "peak":
                stats[key] = max(stats[key], earlier[key])
            else:
                _raise_peaks(stats[key], earlier[key])
