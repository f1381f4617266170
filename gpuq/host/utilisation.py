"""Divides a card's utilisation among its processes.

The card's figure is sound, but it is a mean over as much as the last second, so it includes processes that have
ended. The figures for single processes are missing or all zero on some drivers, and noisy on the rest.
"""

import math
from collections.abc import Collection

from gpuq.host.reading import GpuReading

LAG_S = 1.5


class UtilisationSplitter:
    """Splits one card's utilisation, reading after reading."""

    def __init__(self) -> None:
        self._before: dict[int, float] = {}  # by pid
        self._left_at = -math.inf  # when a process was last found to have gone
        self.unlisted = 0.0  # the card's whole figure, unless it may be that of a job which has left

    def split(self, gpu: GpuReading, ours: Collection[int], vacated: bool, now: float) -> dict[int, float]:
        """By pid. `ours` are the jobs' processes, and `vacated` says that a job has left since the last reading."""
        total = gpu.util or 0
        own_figures = {process.pid: process.util or 0 for process in gpu.processes or () if not process.graphics}
        if vacated or self._before.keys() - own_figures.keys():
            self._left_at = now
        lagging = now - self._left_at < LAG_S
        self.unlisted = 0 if lagging else total
        if weight := sum(own_figures.values()):
            scale = min(total / weight, 1 if lagging else math.inf)
            shares = {pid: figure * scale for pid, figure in own_figures.items()}
        else:
            shares = self._guess(own_figures.keys(), ours, total, lagging)
        self._before = shares
        return {process.pid: shares.get(process.pid, 0) for process in gpu.processes or ()}

    def _guess(self, pids: Collection[int], ours: Collection[int], total: float, lagging: bool) -> dict[int, float]:
        """With no figures for single processes, outsiders keep their earlier shares and the jobs split the rest."""
        jobs, outsiders = [pid for pid in pids if pid in ours], [pid for pid in pids if pid not in ours]
        if not jobs and not lagging:
            return dict.fromkeys(outsiders, total / max(1, len(outsiders)))
        shares = {pid: min(self._before.get(pid, 0), total / len(outsiders)) for pid in outsiders}
        return shares | dict.fromkeys(jobs, (total - sum(shares.values())) / max(1, len(jobs)))
