"""What an attempt has used so far."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from gpuq.models.base import Record
from gpuq.units import MAX_MIB

Framework = Literal["PyTorch", "TensorFlow", "JAX"]
_Mib = Annotated[int, Field(ge=0, le=MAX_MIB)]
# The largest CUDA context that users report is 1,687 MiB, with an older PyTorch on an RTX 3090.
LARGEST_CONTEXT_MIB = 2048


# What an allocation can fail at: gpuq's cap, a full card, or a limit that the script set itself.
Limit = Literal["cap", "card", "script"]


class OutOfMemory(Record):
    """An allocation that failed, in a process that never got over it. Sizes are the job's on that GPU."""

    tried_mib: _Mib | None = None
    live_mib: _Mib  # tensors and contexts
    held_mib: _Mib  # pools and contexts
    limit: Limit | None = None
    went_on: bool = False  # a later process of the job used a GPU


class FrameworkPeak(Record):
    """Each figure is for the GPU on which it was highest."""

    framework: Framework
    tensors_mib: _Mib  # live tensors
    pool_mib: _Mib | None = None  # what the allocator held, if the framework tells
    total_mib: _Mib | None = None  # the pool, or else the tensors, and the contexts
    context_mib: _Mib | None = None  # of one process, if it was measured
    need_mib: _Mib | None = None  # the pool that its tensors call for, and the contexts
    out_of_memory: OutOfMemory | None = None

    def at_least(self, other: FrameworkPeak | None) -> FrameworkPeak:
        """`other` is the earlier one."""
        if other is None:
            return self
        sizes: dict[str, Any] = {
            name: max(filter(None, (getattr(self, name), getattr(other, name))), default=None)
            for name in ("pool_mib", "total_mib", "context_mib", "need_mib")
        }
        return max(self, other, key=lambda peak: peak.tensors_mib).but(**sizes, out_of_memory=self.out_of_memory)


# A job can take memory and give it back between samples; after this long, seeing none means none.
CONCLUSIVE_S = 10
# A reading that comes later than this after its time leaves a gap.
LATE_S = 3
# Memory that is held for less than this is a spike, such as a trial of cuDNN's, which takes what it can get.
SPIKE_S = 0.5
# The driver rounds, and libraries keep small buffers, so a job can be a little over without doing harm.
TOLERANCE_MIB = 256


@dataclass(frozen=True, kw_only=True)
class Share:
    """A job's part of one card."""

    mib: int | None  # None where the driver does not tell it apart
    util: int | None  # likewise
    load: float | None  # the best guess at its recent utilisation, for placement; None until it is on the card
    pids: tuple[int, ...] = ()  # its processes there


class Sample(NamedTuple):
    """One card at one time. None is unknown."""

    at: float
    seconds: float  # the time up to `at` that it stands for
    gpu: int
    job_mib: int | None
    card_mib: int | None
    total_mib: int | None
    job_util: int | None
    card_util: int | None
    card_memory_util: int | None


class GpuUsage(Record):
    peak_mib: int = 0
    measured_s: float = 0  # time for which the job's own utilisation could be told
    busy_s: float = 0  # of that time


class Usage(Record):
    gpus: dict[int, GpuUsage] = Field(default_factory=dict)  # by index, for each card it was given or seen on
    watched_s: float = 0  # time for which the driver told its memory apart from others'
    steady_s: float = 0  # time at work since its peak last grew
    early_need_mib: int | None = None  # its need when it had first worked steadily
    idle_s: float = 0  # time since it last worked on a GPU
    peak_ram_mib: int | None = None
    cpu_s: float = 0
    framework: FrameworkPeak | None = None
    lasting_mib: int | None = None  # the sampled peak without spikes
    latest: tuple[tuple[int, float], ...] = ()  # the samples of the last SPIKE_S in which it held memory: MiB, seconds
    shared: bool = False  # another job has had a place on one of its cards
    uncapped: tuple[str, ...] = ()  # programs of a job with --mem that took GPU memory with no cap
    shared_files: dict[str, int] = Field(default_factory=dict)  # by path: another job that was writing it too
    next_reading_by_s: float | None = None  # the attempt's age by which the next reading of its memory is due
    missed_reading: bool = False  # as when the daemon was down, or the driver hung
    pauses: int = 0
    paused_s: float = 0
    paused_by_hand_s: float = 0  # of that time

    def with_reading(self, age_s: float, every_s: float) -> Usage:
        """Notes that the driver has shown the attempt's memory, which is read every `every_s`."""
        return self.but(missed_reading=self._has_gap(age_s), next_reading_by_s=age_s + every_s + LATE_S)

    def _has_gap(self, age_s: float) -> bool:
        return self.missed_reading or (self.next_reading_by_s is not None and age_s > self.next_reading_by_s)

    def peak_is_partial(self, age_s: float) -> bool:
        """Whether a higher peak may have gone unseen. A framework counts on through a gap, if it held all there was."""
        sampled_mib = max((gpu.peak_mib for gpu in self.gpus.values()), default=0)
        counted_mib = (self.framework and not self.uncapped and self.framework.total_mib) or 0
        return self._has_gap(age_s) and not (counted_mib and sampled_mib <= counted_mib * (1 + CREEP))

    def with_framework(self, peak: FrameworkPeak | None) -> Usage:
        return self.but(framework=peak.at_least(self.framework)) if peak else self

    @property
    def peak_mem_mib(self) -> int | None:
        """On its fullest card. The framework's own count catches a peak that falls between two samples."""
        sampled = max((gpu.peak_mib for gpu in self.gpus.values()), default=0)
        peak = max(sampled, (self.framework and self.framework.total_mib) or 0)
        return peak if peak or self.watched_s >= CONCLUSIVE_S else None

    @property
    def need_mib(self) -> int | None:
        """The least that it could have run in, on its fullest card: its peak without caches and spikes."""
        peak_mib, framework = self.peak_mem_mib, self.framework
        if not peak_mib:
            return peak_mib
        if framework and framework.need_mib:
            # More than a known pool explains is another library's or program's.
            unexplained = framework.pool_mib and (self.lasting_mib or 0) > (framework.total_mib or 0) + TOLERANCE_MIB
            return self.lasting_mib if unexplained else min(framework.need_mib, peak_mib)
        if framework or self.lasting_mib is None:
            return peak_mib
        # What came last has not been shown to be brief.
        return max([self.lasting_mib, *(mib for mib, _ in self.latest)])

    @property
    def out_of_memory(self) -> OutOfMemory | None:
        return self.framework.out_of_memory if self.framework else None

    @property
    def ran_out(self) -> bool:
        """Whether a process of it ran out of GPU memory for good, whatever its exit code. Its peak is then no need."""
        return self.out_of_memory is not None

    @property
    def mean_util(self) -> float | None:
        measured_s = sum(gpu.measured_s for gpu in self.gpus.values())
        return 100 * sum(gpu.busy_s for gpu in self.gpus.values()) / measured_s if measured_s else None


def weighted_mean(values: Sequence[int | None], seconds: Sequence[float]) -> float | None:
    """Unknown values are left out, not counted as zero."""
    known = [(value, weight) for value, weight in zip(values, seconds, strict=True) if value is not None]
    total = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / total if total else None


# Allocators creep; growth below this share of the peak does not count as growing.
CREEP = 0.02
MAX_LATEST = 16


def add_sample(
    usage: Usage,
    own_gpus: Collection[int],
    shares: Mapping[int, Share],
    seconds: float,
    ram_mib: int,
    cpu_s: float,
    framework: FrameworkPeak | None = None,
) -> Usage:
    """Adds one sample to what an attempt has used."""
    gpus = dict(usage.gpus)
    for index, share in shares.items():
        before = gpus.get(index) or GpuUsage()
        gpus[index] = GpuUsage(
            peak_mib=max(before.peak_mib, share.mib or 0),
            measured_s=before.measured_s + (0 if share.util is None else seconds),
            busy_s=before.busy_s + seconds * (share.util or 0) / 100,
        )
    own = [shares.get(index) for index in own_gpus]
    watched = bool(own) and all(share and share.mib is not None for share in own)
    idle = bool(own) and all(share and share.util == 0 for share in own)
    working = any(share.load and share.load >= 1 for share in shares.values()) and not idle
    sizes = [share.mib for share in shares.values()] + [framework.total_mib if framework else None]
    grew = any((mib or 0) > (usage.peak_mem_mib or 0) * (1 + CREEP) for mib in sizes)
    latest, lasting_mib = usage.latest, usage.lasting_mib
    if held_mib := max((share.mib or 0 for share in shares.values()), default=0):
        latest = (*latest, (held_mib, seconds))[-MAX_LATEST:]
        while sum(gap_s for _, gap_s in latest[1:]) >= SPIKE_S:
            latest = latest[1:]
        if len(latest) == MAX_LATEST or sum(gap_s for _, gap_s in latest) >= SPIKE_S:
            lasting_mib = max(lasting_mib or 0, min(mib for mib, _ in latest))
    steady_s = 0 if grew else usage.steady_s + seconds * (watched and working)
    return usage.but(
        gpus=gpus,
        latest=latest,
        lasting_mib=lasting_mib,
        watched_s=usage.watched_s + seconds * watched,
        steady_s=steady_s,
        early_need_mib=usage.early_need_mib or (usage.need_mib if steady_s >= SPIKE_S and usage.lasting_mib else None),
        idle_s=usage.idle_s + seconds if idle else 0,
        peak_ram_mib=max(usage.peak_ram_mib or 0, ram_mib) or None,
        cpu_s=max(usage.cpu_s, cpu_s),
    ).with_framework(framework)
