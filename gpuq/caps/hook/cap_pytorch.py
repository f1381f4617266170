"""PyTorch: a share of each GPU, set when the script itself starts CUDA, and moved as the context is measured."""

import os
from contextlib import suppress
from typing import Any

from . import report
from .budget import with_slack
from .cudnn_trials import Trials
from .patching import after, before

# Older versions can create a context on each GPU that is capped, in every rank of a job.
CAPS_WITHOUT_CONTEXT_SINCE = (2, 11)


def patch(torch: Any) -> None:
    cap = _Cap(torch)
    before(torch._C, "_cuda_setMemoryFraction", cap.clamp)
    after(torch._C, "_cuda_setDevice", lambda _, device: cap.apply(device))
    for reset in "_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats":
        before(torch._C, reset, lambda device: report.write())
    torch.cuda._lazy_call(cap.start)


class _Cap:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._set_fraction = getattr(torch._C, "_cuda_setMemoryFraction", None)  # as it is before the patch
        self._devices = range(0)
        self._native = True
        self._limits: dict[int, int] = {}  # gpuq's limit in bytes, on each GPU that is capped so far
        self._asked: dict[int, float] = {}  # the script's own shares
        self._trials = Trials(torch)
        self._allocations_at_failure: dict[int, int] = {}

    def start(self) -> None:
        # An error here would reach the script as DeferredCudaCallError.
        capped = False
        with suppress(Exception):
            self._devices = range(self._torch._C._cuda_getDeviceCount())
            # cudaMallocAsync, the other back end, creates a context on each GPU that is capped.
            self._native = getattr(self._torch._C, "_cuda_getAllocatorBackend", lambda: "native")() == "native"
            version = tuple(int(part) for part in self._torch.__version__.split(".")[:2])
            if len(self._devices) == 1 or (self._native and version >= CAPS_WITHOUT_CONTEXT_SINCE):
                for device in self._devices:
                    self.apply(device)
            # With no caching, the allocator keeps no count and has no limit.
            capped = bool(self._set_fraction) and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
        with suppress(Exception):
            report.add("PyTorch", self._read, capped, self._set_limit)
        with suppress(Exception):  # since 1.13, and not with cudaMallocAsync
            self._torch._C._cuda_attach_out_of_memory_observer(self._note_failure)

    def clamp(self, fraction: float, device: int) -> "tuple[float, int]":
        self._asked[device] = fraction
        limit = self._limits.get(device) or report.first_limit(device)
        if limit:
            self._limits[device] = limit
            fraction = min(fraction, limit / self._total(device))
        return fraction, device

    def _total(self, device: int) -> int:
        return int(self._torch.cuda.get_device_properties(device).total_memory)

    def apply(self, device: int) -> None:
        if device in self._devices and device not in self._limits and report.first_limit(device):
            # PYTORCH_CUDA_ALLOC_CONF may have set a lower share. With no limit, cudaMallocAsync gives a huge one.
            current = getattr(self._torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
            self._torch.cuda.set_per_process_memory_fraction(min(1.0, current(device)), device)

    def _set_limit(self, device: int, limit: "int | None", give_back_cache: bool) -> None:
        if self._set_fraction and limit and limit != self._limits.get(device, limit):
            self._limits[device] = limit
            self._set_fraction(*self.clamp(self._asked[device], device))
        # A lower limit frees nothing by itself. cudaMallocAsync's way of freeing would break a graph's capture.
        if give_back_cache and self._native:
            self._torch._C._cuda_setDevice(device)  # or freeing would create a context on the first GPU
            self._torch.cuda.empty_cache()

    def _read(self) -> "dict[int, report.Memory]":
        memories = {}
        for device in self._devices:
            stats = self._torch.cuda.memory_stats_as_nested_dict(device)
            if stats and stats["reserved_bytes"]["all"]["peak"]:
                memories[device] = self._measure(device, stats)
                self.apply(device)
            failed_at = self._allocations_at_failure.get(device)
            if failed_at is not None and stats["allocation"]["all"]["allocated"] > failed_at:
                # As cudnn.benchmark or a search for the batch size does, it has gone on with less.
                del self._allocations_at_failure[device]
                report.forget_failure(device)
        return memories

    def _measure(self, device: int, stats: Any) -> report.Memory:
        tensors, pool = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        if self._native and self._trials.possible:
            needed, certain = self._trials.measure(device)
        else:
            needed = certain = with_slack(tensors["peak"], pool["peak"])
        return report.Memory(tensors["peak"], pool["peak"], pool["current"], needed, certain)

    def _note_failure(self, device: int, tried: int, allowed: int, free: int) -> None:
        """PyTorch calls this before it raises, so it is known however the script deals with the error."""
        with suppress(Exception):
            stats = self._torch.cuda.memory_stats_as_nested_dict(device)
            live, pool = (stats[kind]["all"]["current"] for kind in ("allocated_bytes", "reserved_bytes"))
            ours = self._limits.get(device, float("inf"))
            asked = self._asked.get(device, 1.0) * self._total(device)
            if asked < min(ours, self._total(device), pool + tried):
                limit = "script"
            else:
                limit = "cap" if pool + tried > ours else "card"
            self._allocations_at_failure[device] = stats["allocation"]["all"]["allocated"]
            report.note_failure(device, tried, live, pool, limit)
