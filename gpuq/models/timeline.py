"""The history of the cards: who had which, and how busy each was."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuq.models.base import Record

GPU_SAMPLE_EVERY_S = 2
KEPT_GPU_SAMPLES = 300


class AllocationInterval(NamedTuple):
    """One person's time on one card: a job, a run of short jobs, or use outside the queue."""

    gpu: int
    user: str
    start: float
    end: float
    jobs: int  # 0 outside the queue
    first_job: int | None
    name: str  # of that job, or of the outside program

    @property
    def key(self) -> str:
        return f"{self.gpu}:{self.first_job}:{self.start:.3f}:{self.user}"


class AllocationIntervals(Record):
    intervals: tuple[AllocationInterval, ...]


class GpuSample(NamedTuple):
    """Every card at one time, by index. None is unknown."""

    at: float
    util: tuple[int | None, ...]
    used_mib: tuple[int | None, ...]


def gpu_sample_of(at: float, cards: Sequence[tuple[int | None, int | None]]) -> GpuSample:
    """From each card's utilisation and memory in use."""
    return GpuSample(at, tuple(util for util, _ in cards), tuple(mib for _, mib in cards))


class GpuSamples(Record):
    gpu_samples: tuple[GpuSample, ...]
