"""PyTorch: the places where a process can wait with little memory, and what it gives back there.

A step's activations are dead after an optimizer's step, before a loader's next batch and before a call of
`generate`. No tensor moves, so a pause cannot change a result.
"""

import functools
import sys
from typing import Any

from .card_guard import visible_uuids
from .pause import SLACK_BYTES, Pauser, Pool

# The allocator needs this much more than its tensors, for the gaps between them.
FRAGMENTATION = 1.25

_pauser: Any = None


def patch_pytorch(torch: Any) -> None:
    global _pauser
    pauser = _pauser = Pauser(_PyTorch(torch))
    is_compiling = _compile_check(torch)

    def after_step(optimizer: Any, arguments: Any, named: Any) -> None:
        # torch.compile traces this function, and drops the branch.
        if not is_compiling():
            pauser.after_step()

    optimizers = sys.modules.get("torch.optim.optimizer")
    if hasattr(optimizers, "register_optimizer_step_post_hook"):  # since PyTorch 2.0
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
    _pause_before(sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter, "__next__")


def patch_generate(generation: Any) -> None:
    _pause_before(generation.GenerationMixin, "generate")


def _pause_before(owner: Any, name: str) -> None:
    """Not patching.before, which would swallow what a script's signal handler raises during a pause."""
    function, is_compiling = getattr(owner, name), _compile_check(sys.modules["torch"])
    before_batch = _pauser.before_batch

    @functools.wraps(function)
    def patched(*arguments: Any, **named: Any) -> Any:
        if not is_compiling():
            before_batch()
        return function(*arguments, **named)

    setattr(owner, name, patched)


def _compile_check(torch: Any) -> Any:
    places = getattr(torch, "compiler", None), getattr(torch, "_utils", None)
    return next((place.is_compiling for place in places if hasattr(place, "is_compiling")), bool)  # type: ignore[union-attr]


class _PyTorch(Pool):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
        self._peaks: dict[int, int] = {}  # scripts reset PyTorch's own

    def on_gpu(self) -> bool:
        return bool(self._torch.cuda.is_initialized())

    def in_backward(self) -> bool:
        return bool(self._graph_task() != -1)

    def ranks(self) -> "tuple[int, int]":
        distributed = getattr(self._torch, "distributed", None)
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1

    def capturing(self) -> bool:
        cuda = self._torch.cuda
        for device in self._stats() if hasattr(cuda, "is_current_stream_capturing") else ():
            with cuda.device(device):
                if cuda.is_current_stream_capturing():
                    return True
        return False

    def kept(self) -> "dict[str, int]":
        # A segment is freed only if no part of it is in use.
        parts = "allocated_bytes", "inactive_split_bytes"
        return self._by_uuid(
            {device: sum(_now(stats, part) for part in parts) for device, stats in self._stats().items()}
        )

    def give_back(self) -> "dict[str, int]":
        cuda, before = self._torch.cuda, self._stats()
        for device in before:
            # On any other GPU these calls would create a context. The first also ends NCCL's collectives.
            with cuda.device(device):
                cuda.synchronize()
                cuda.empty_cache()
        needs = {}
        for device, stats in self._stats().items():
            # An allocator that runs short drops its cache, so the job may need far less than it had.
            enough = min(_now(before[device], "reserved_bytes") - SLACK_BYTES, FRAGMENTATION * self._peaks[device])
            needs[device] = max(0, int(enough) - _now(stats, "reserved_bytes"))
        return self._by_uuid(needs)

    def confine(self) -> None:
        cuda = self._torch.cuda
        for device, stats in self._stats().items():
            share = (_now(stats, "reserved_bytes") + SLACK_BYTES) / cuda.get_device_properties(device).total_memory
            cuda.set_per_process_memory_fraction(min(1.0, share), device)

    def _stats(self) -> "dict[int, Any]":
        """Of each GPU on which the process has allocated."""
        found = {}
        for device in range(self._torch._C._cuda_getDeviceCount()) if self.on_gpu() else ():
            stats = self._torch.cuda.memory_stats_as_nested_dict(device)
            if stats and (stats["reserved_bytes"]["all"]["peak"] or device in self._peaks):
                self._peaks[device] = max(self._peaks.get(device, 0), stats["allocated_bytes"]["all"]["peak"])
                found[device] = stats
        return found

    def _by_uuid(self, sizes: "dict[int, int]") -> "dict[str, int]":
        return {uuid: sizes[device] for device, uuid in enumerate(visible_uuids()) if device in sizes}


def _now(stats: Any, name: str) -> int:
    return int(stats[name]["all"]["current"])
