"""What a job's framework says of its own memory."""

from gpuq.records.base import Record


class FrameworkPeak(Record):
    """On the job's fullest GPU. Neither figure includes the CUDA context."""

    framework: str
    tensors_mib: int  # live tensors
    pool_mib: int | None = None  # what the allocator held, if the framework tells
