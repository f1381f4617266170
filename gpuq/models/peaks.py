"""What a job's framework says of its own memory."""

from typing import Annotated, Literal

from pydantic import Field

from gpuq.models.base import Record
from gpuq.units import MAX_MIB

Framework = Literal["PyTorch", "TensorFlow", "JAX"]
_Mib = Annotated[int, Field(ge=0, le=MAX_MIB)]
# The largest CUDA context that users report is 1,687 MiB, with an older PyTorch on an RTX 3090.
LARGEST_CONTEXT_MIB = 2048


class FrameworkPeak(Record):
    """Each figure is for the GPU on which it was highest."""

    framework: Framework
    tensors_mib: _Mib  # live tensors
    pool_mib: _Mib | None = None  # what the allocator held, if the framework tells
    total_mib: _Mib | None = None  # the pool, or else the tensors, and the contexts
    context_mib: _Mib | None = None  # of one process, if it was measured

    def at_least(self, other: "FrameworkPeak | None") -> "FrameworkPeak":
        if other is None:
            return self
        sizes = {
            name: max(filter(None, (getattr(self, name), getattr(other, name))), default=None)
            for name in ("pool_mib", "total_mib", "context_mib")
        }
        return max(self, other, key=lambda peak: peak.tensors_mib).but(**sizes)
