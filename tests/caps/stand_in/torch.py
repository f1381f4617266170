"""As much of PyTorch as the hook calls, on two pretend 10000 MiB GPUs."""

import os
from types import SimpleNamespace

__version__ = os.environ.get("STAND_IN_VERSION", "2.11.0+cu130")

fractions = {}
peak_mib = {0: 0, 1: 0}
_queued = []


def allocate(mib, device=0):
    while _queued:
        _queued.pop()()
    peak_mib[device] += mib


def _stats(device):
    tensors = peak_mib[device] * 2**20
    return {
        "allocated_bytes": {"all": {"peak": tensors}},
        "reserved_bytes": {"all": {"peak": 2 * tensors, "current": 2 * tensors}},
    }


_C = SimpleNamespace(
    _cuda_getDeviceCount=lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
    _cuda_setMemoryFraction=lambda fraction, device: fractions.update({device: fraction}),
    _cuda_resetPeakMemoryStats=lambda device: peak_mib.update({device: 0}),
)
cuda = SimpleNamespace(
    _lazy_call=_queued.append,
    get_device_properties=lambda device: SimpleNamespace(total_memory=10000 * 2**20),
    set_per_process_memory_fraction=lambda fraction, device: _C._cuda_setMemoryFraction(fraction, device),
    memory_stats_as_nested_dict=_stats,
)
