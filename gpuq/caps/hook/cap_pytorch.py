"""PyTorch: a share of each GPU, set when the script itself starts CUDA."""

import os
from contextlib import suppress

from .patching import before
from .peak_writer import PeakWriter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .peak_writer import Peaks

# Older versions can create a context on each GPU that is capped, in every rank of a job.
CAPS_WITHOUT_CONTEXT_SINCE = (2, 11)


def patch(torch: "Any") -> None:
    cap = _Cap(torch)
    torch.cuda._lazy_call(cap.start)
    before(torch._C, "_cuda_setMemoryFraction", cap.clamp)
    for reset in "_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats":
        before(torch._C, reset, lambda device: cap.peaks.write())


class _Cap:
    def __init__(self, torch: "Any") -> None:
        self._torch = torch
        self._devices = range(0)
        self._capped: set[int] = set()
        self.peaks = PeakWriter("PyTorch", self._read_peaks_and_cap_used_devices)

    def start(self) -> None:
        # An error here would reach the script as DeferredCudaCallError.
        with suppress(Exception):
            self._devices = range(self._torch._C._cuda_getDeviceCount())
            version = tuple(int(part) for part in self._torch.__version__.split(".")[:2])
            if len(self._devices) == 1 or version >= CAPS_WITHOUT_CONTEXT_SINCE:
                for device in self._devices:
                    self._cap(device)
        with suppress(Exception):
            self.peaks.start()

    def clamp(self, fraction: float, device: int) -> "tuple[float, int]":
        self._capped.add(device)
        if "GPUQ_JOB_CAP_MIB" in os.environ:
            total_bytes = self._torch.cuda.get_device_properties(device).total_memory
            fraction = min(fraction, int(os.environ["GPUQ_JOB_CAP_MIB"]) * 2**20 / total_bytes)
        return fraction, device

    def _cap(self, device: int) -> None:
        if "GPUQ_JOB_CAP_MIB" not in os.environ or device in self._capped:
            return
        # PYTORCH_CUDA_ALLOC_CONF may have set a lower share.
        current = getattr(self._torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
        self._torch.cuda.set_per_process_memory_fraction(*self.clamp(current(device), device))

    def _read_peaks_and_cap_used_devices(self) -> "Peaks":
        peaks: Peaks = {}
        for device in self._devices:
            stats = self._torch.cuda.memory_stats_as_nested_dict(device)
            if stats and stats["reserved_bytes"]["all"]["peak"]:
                peaks[device] = (
                    stats["allocated_bytes"]["all"]["peak"],
                    stats["reserved_bytes"]["all"]["peak"],
                )
                self._cap(device)
        return peaks
