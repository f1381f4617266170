"""gpuq's real policy, told only what the daemon would know."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.replay.machine import CAPACITY_MIB, GPUS, RunningAttempt
from benchmarks.replay.streams import Job
from gpuq.models.request import Resources
from gpuq.models.settings import Settings
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.estimator import Estimator, RunStats, signature_of
from gpuq.scheduler.fairshare import RecentUse
from gpuq.scheduler.plan import plan
from gpuq.scheduler.snapshot import Card, Outsider, RunningJob, Snapshot, WaitingJob


class Gpuq:
    def __init__(self, auto_mem: bool = False, outside_mib: int = 0) -> None:
        self.auto_mem = auto_mem
        self.settings = Settings()
        outsiders = (Outsider(user=None, what="python", pid=1, mib=outside_mib),) if outside_mib else ()
        self.cards = [
            Card(index=gpu, uuid="", name="", capacity_mib=CAPACITY_MIB, outsiders=() if gpu else outsiders)
            for gpu in range(GPUS)
        ]
        self.jobs: dict[int, Job] = {}
        self.requests: dict[int, WaitingJob] = {}
        self.backlog = Backlog()
        self.estimator = Estimator()
        self.recent = RecentUse({}, 0)

    def submit(self, job: Job, now: float) -> None:
        mem_mib = None if self.auto_mem else job.declared_mib
        self.jobs[job.id] = job
        self._queue(
            WaitingJob(
                id=job.id,
                user=job.user,
                resources=Resources(gpus=job.gpus, mem_mib=mem_mib, auto_mem=self.auto_mem),
                signature=signature_of(job.user, "/", job.argv),
                since=now,
            )
        )

    def elapse(self, runs: Sequence[RunningAttempt], now: float, later: float) -> None:
        running = [self._observe(run, now) for run in runs]
        self.recent.advance(self.cards, running, later, self.settings.scheduling.half_life_s)

    def end(self, run: RunningAttempt, now: float, out_of_memory: bool) -> None:
        job, request = run.job, self.requests[run.job.id]
        seconds = now - run.started_at
        failed_at_mib = (run.reserved_mib or CAPACITY_MIB) if out_of_memory else None
        self.estimator.learn(
            RunStats(
                signature=request.signature,
                gpus=job.gpus,
                seconds=seconds,
                succeeded=not out_of_memory,
                peak_mib=None if out_of_memory else job.mem_mib,
                util=job.util * run.done_s / seconds if seconds else None,
                out_of_memory_at_mib=failed_at_mib,
            )
        )
        if out_of_memory:
            self._queue(replace(request, since=now, failed_at_mib=failed_at_mib, restarts=request.restarts + 1))

    def start(self, runs: Sequence[RunningAttempt], now: float) -> list[RunningAttempt]:
        if not self.backlog:
            return []
        snapshot = Snapshot(
            cards=self.cards,
            running=[self._observe(run, now) for run in runs],
            backlog=self.backlog,
            estimator=self.estimator,
            recent_use=self.recent.use,
            rules=self.settings.scheduling,
            cores=16,
            ram_mib=128 * 1024,
        )
        started = []
        for start in plan(snapshot, now):
            self.backlog.remove(start.job)
            job = self.jobs[start.job]
            started.append(RunningAttempt(job=job, gpus=start.gpus, reserved_mib=start.reserved_mib, started_at=now))
        return started

    def _queue(self, request: WaitingJob) -> None:
        self.requests[request.id] = request
        self.backlog.add(request)

    def _observe(self, run: RunningAttempt, now: float) -> RunningJob:
        job, request = run.job, self.requests[run.job.id]
        busy_s = now - run.started_at - job.warmup_s
        sampled = run.gpus if busy_s >= self.settings.host.sample_every_s else ()
        return RunningJob(
            id=job.id,
            user=job.user,
            resources=request.resources,
            signature=request.signature,
            started_at=run.started_at,
            gpus=run.gpus,
            reserved_mib=run.reserved_mib,
            used_mib=dict.fromkeys(sampled, job.mem_mib),
            util=dict.fromkeys(sampled, job.util * run.speed),
            warm_peak_mib=job.mem_mib if busy_s >= self.settings.jobs.warm_after_s else None,
        )
