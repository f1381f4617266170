"""Adds one sample to what an attempt has used."""

from collections.abc import Collection, Mapping

from gpuq.models.usage import FrameworkPeak, GpuUsage, Share, Usage

# Allocators creep; growth below this share of the peak does not make a job cold again.
CREEP = 0.02


def add_sample(
    usage: Usage,
    own_gpus: Collection[int],
    shares: Mapping[int, Share],
    seconds: float,
    ram_mib: int,
    cpu_s: float,
    framework: FrameworkPeak | None = None,
) -> Usage:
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
    return usage.but(
        gpus=gpus,
        watched_s=usage.watched_s + seconds * watched,
        steady_s=0 if grew else usage.steady_s + seconds * (watched and working),
        idle_s=usage.idle_s + seconds if idle else 0,
        peak_ram_mib=max(usage.peak_ram_mib or 0, ram_mib) or None,
        cpu_s=max(usage.cpu_s, cpu_s),
    ).with_framework(framework)
