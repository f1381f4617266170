"""What a job's framework says of its own memory."""

from typing import Annotated, Literal

from pydantic import Field

from gpuq.records.base import Record
from gpuq.units import MAX_MIB

Framework = Literal["PyTorch", "TensorFlow", "JAX"]
_Mib = Annotated[int, Field(ge=0, le=MAX_MIB)]


class FrameworkPeak(Record):
    """On the job's fullest GPU. Neither figure includes the CUDA context."""

    framework: Framework
    tensors_mib: _Mib  # live tensors
    pool_mib: _Mib | None = None  # what the allocator held, if the framework tells
