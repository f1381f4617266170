"""Models of the usual policies. In all of them, later jobs pass one that does not fit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from benchmarks.replay.machine import CAPACITY_MIB, GPUS, End, RunningAttempt
from benchmarks.replay.streams import DAY, Job


class Baseline:
    def __init__(
        self,
        order: Literal["arrival", "fair share", "short first", "shortest"],
        packing: Literal["whole", "most room", "first fit"],
        outside_mib: int = 0,
    ) -> None:
        self.order, self.packing, self.outside_mib = order, packing, outside_mib
        self.waiting: list[Job] = []
        self.use: defaultdict[str, float] = defaultdict(float)

    def submit(self, job: Job, now: float) -> None:
        self.waiting.append(job)

    def elapse(self, runs: Sequence[RunningAttempt], now: float, later: float) -> None:
        for user in self.use:
            self.use[user] *= 0.5 ** ((later - now) / DAY)
        for run in runs:
            self.use[run.job.user] += (later - now) * run.job.gpus * self._size(run.job) / CAPACITY_MIB

    def end(self, run: RunningAttempt, now: float, end: End) -> None:
        if end is not End.DONE:
            self.waiting.append(run.job)

    def start(self, runs: Sequence[RunningAttempt], now: float) -> list[RunningAttempt]:
        room = [CAPACITY_MIB - self.outside_mib * (gpu == 0) for gpu in range(GPUS)]
        for run in runs:
            for gpu in run.gpus:
                room[gpu] -= self._size(run.job)
        started = []
        for job in sorted(self.waiting, key=self._rank):
            fitting = [gpu for gpu in range(GPUS) if room[gpu] >= self._size(job)]
            if self.packing == "most room":
                fitting.sort(key=lambda gpu: -room[gpu])
            if len(fitting) >= job.gpus:
                gpus = tuple(fitting[: job.gpus])
                for gpu in gpus:
                    room[gpu] -= self._size(job)
                self.waiting.remove(job)
                started.append(RunningAttempt(job=job, gpus=gpus, reserved_mib=self._size(job), started_at=now))
        return started

    def _size(self, job: Job) -> int:
        return CAPACITY_MIB if self.packing == "whole" else job.declared_mib

    def _rank(self, job: Job) -> tuple[bool, float, int]:
        if self.order in ("fair share", "short first"):
            return self.order == "short first" and not job.short, self.use[job.user], job.id
        return False, job.duration_s if self.order == "shortest" else 0, job.id
