"""As much of PyTorch as a pause needs: a caching allocator on the first simulated GPU, and an optimizer's hooks."""

import contextlib
import ctypes
import os
import sys
from types import SimpleNamespace

__version__ = "2.16.0"
MIB = 2**20

_driver = ctypes.CDLL("libcuda.so.1")
_driver.sim_total_bytes.restype = ctypes.c_ulonglong
_state = SimpleNamespace(live=0, pool=0, peak=0, peak_pool=0, fraction=1.0, started=False)
_queued, _hooks = [], []


class OutOfMemoryError(RuntimeError):
    pass


def allocate(mib):
    """A negative size frees tensors, and leaves their memory in the cache."""
    if not _state.started:
        _state.started = True
        assert not _driver.cuInit(0)
        for call in _queued:
            call()
    live = _state.live + mib * MIB
    if live > _state.pool and (live > _state.fraction * _driver.sim_total_bytes(0) or not _resize(live)):
        raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {mib}.00 MiB.")
    _state.live, _state.peak, _state.peak_pool = live, max(_state.peak, live), max(_state.peak_pool, _state.pool)


def step():
    for hook in _hooks:
        hook(None, (), {})


def _resize(pool):
    if _driver.sim_book(0, ctypes.c_longlong(pool - _state.pool)):
        return False
    _state.pool = pool
    return True


def _stats(device):
    return {
        "allocated_bytes": {"all": {"peak": _state.peak, "current": _state.live}},
        "reserved_bytes": {"all": {"peak": _state.peak_pool, "current": _state.pool}},
        "inactive_split_bytes": {"all": {"current": 0}},
    }


class _BaseDataLoaderIter:
    def __next__(self):
        return "batch"


batches = _BaseDataLoaderIter()
_C = SimpleNamespace(
    _cuda_getDeviceCount=lambda: 1,
    _cuda_setDevice=lambda device: None,
    _cuda_setMemoryFraction=lambda fraction, device: setattr(_state, "fraction", fraction),
)
cuda = SimpleNamespace(
    _lazy_call=_queued.append,
    is_initialized=lambda: _state.started,
    device=lambda device: contextlib.ExitStack(),
    synchronize=lambda: None,
    empty_cache=lambda: _resize(_state.live),
    get_device_properties=lambda device: SimpleNamespace(total_memory=_driver.sim_total_bytes(0)),
    set_per_process_memory_fraction=lambda fraction, device: _C._cuda_setMemoryFraction(fraction, device),
    memory_stats_as_nested_dict=_stats,
)
distributed = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: "RANK" in os.environ,
    get_rank=lambda: int(os.environ["RANK"]),
    get_world_size=lambda: int(os.environ["WORLD_SIZE"]),
)
sys.modules["torch.optim.optimizer"] = SimpleNamespace(register_optimizer_step_post_hook=_hooks.append)
sys.modules["torch.utils.data.dataloader"] = SimpleNamespace(_BaseDataLoaderIter=_BaseDataLoaderIter)
