"""gpuq's real policy, told only what the daemon would know."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.replay.machine import CAPACITY_MIB, GPUS, SEEN_S, End, RunningAttempt
from benchmarks.replay.streams import HOUR, Job
from gpuq.models.request import Resources
from gpuq.models.settings import Settings
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.estimator import Estimator, RunStats, signature_of
from gpuq.scheduler.fairshare import advanced
from gpuq.scheduler.plan import plan
from gpuq.scheduler.snapshot import Card, Outsider, Pause, RecentUse, RunningJob, Snapshot, WaitingJob


class Gpuq:
    def __init__(self, auto_mem: bool = False, outside_mib: int = 0, limits: bool = True, pausable: int = 1) -> None:
        """With `limits`, jobs of up to an hour give --time 1h. One job in `pausable` can pause."""
        self.auto_mem, self.limits, self.pausable = auto_mem, limits, pausable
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
        self.recent = RecentUse()

    def submit(self, job: Job, now: float) -> None:
        mem_mib = None if self.auto_mem else job.declared_mib
        time_s = HOUR if self.limits and job.short else None
        self.jobs[job.id] = job
        self._queue(
            WaitingJob(
                id=job.id,
                user=job.user,
                resources=Resources(gpus=job.gpus, mem_mib=mem_mib, auto_mem=self.auto_mem, time_s=time_s),
                signature=signature_of(job.user, "/", job.argv),
                since=now,
            )
        )

    def elapse(self, runs: Sequence[RunningAttempt], now: float, later: float) -> None:
        running = [self._observe(run, now) for run in runs]
        self.recent = advanced(self.recent, self.cards, running, later, self.settings.scheduling)

    def end(self, run: RunningAttempt, now: float, end: End) -> None:
        job, request = run.job, self.requests[run.job.id]
        if end is End.PREEMPTED:
            self._queue(replace(request, may_guess=False))
            return
        seconds = now - run.started_at - run.paused_s
        failed_at_mib = max(run.reserved_mib or CAPACITY_MIB, run.wanted_mib) if end is End.OUT_OF_MEMORY else None
        self.estimator.learn(
            RunStats(
                signature=request.signature,
                gpus=job.gpus,
                seconds=seconds,
                succeeded=end is End.DONE,
                need_mib=run.need_mib or None,
                early_need_mib=job.mem_mib if run.done_s >= SEEN_S else None,
                reserved_mib=run.reserved_mib,
                pausable=job.id % self.pausable == 0,
                said_short=bool(request.resources.time_s),
                util=job.util * run.done_s / seconds if seconds else None,
                out_of_memory_at_mib=failed_at_mib,
            )
        )
        if failed_at_mib:
            self._queue(replace(request, failed_at_mib=failed_at_mib, restarts=request.restarts + 1))

    def start(self, runs: Sequence[RunningAttempt], now: float) -> list[RunningAttempt]:
        by_id, started = {run.job.id: run for run in runs}, []
        while True:
            found = plan(self._snapshot([*runs, *started], now), now)
            for job_id, mib in found.sizes.items():
                by_id[job_id].reserved_mib = mib
            for job_id in found.preemptions:
                by_id[job_id].preempted = True
            for job_id, for_job in (dict.fromkeys(found.resumes) | found.pauses).items():
                by_id[job_id].paused_for, by_id[job_id].paused_at = for_job, now
            for start in found.starts:
                self.backlog.remove(start.job)
                started.append(
                    RunningAttempt(
                        job=self.jobs[start.job],
                        gpus=start.gpus,
                        reserved_mib=start.reserved_mib,
                        started_at=now,
                        grows=self.auto_mem,
                        short=start.short,
                    )
                )
            # A pause takes one training step, which is nothing on this scale.
            if not found.pauses:
                return started

    def _snapshot(self, runs: Sequence[RunningAttempt], now: float) -> Snapshot:
        return Snapshot(
            cards=self.cards,
            running=[self._observe(run, now) for run in runs],
            backlog=self.backlog,
            estimator=self.estimator,
            recent=self.recent,
            rules=self.settings.scheduling,
            cores=16,
            ram_mib=128 * 1024,
        )

    def _queue(self, request: WaitingJob) -> None:
        self.requests[request.id] = request
        self.backlog.add(request)

    def _observe(self, run: RunningAttempt, now: float) -> RunningJob:
        job, request = run.job, self.requests[run.job.id]
        sampled = run.gpus if run.done_s >= self.settings.host.sample_every_s else ()
        used_mib, seen = dict.fromkeys(sampled, run.used_mib), run.done_s >= SEEN_S
        pause = Pause(for_job=run.paused_for, held_mib=used_mib, began_at=run.paused_at)
        return RunningJob(
            id=job.id,
            user=job.user,
            resources=request.resources,
            signature=request.signature,
            started_at=run.started_at,
            gpus=run.gpus,
            reserved_mib=run.reserved_mib,
            used_mib=used_mib,
            util=dict.fromkeys(sampled, job.util * run.speed),
            need_mib=run.need_mib if sampled else None,
            peak_mib=run.need_mib if sampled else None,
            early_need_mib=job.mem_mib if seen else None,
            steady_s=run.done_s,
            warm=run.done_s >= self.settings.jobs.warm_after_s,
            short=run.short,
            resting_mib=run.resting_mib if seen and job.id % self.pausable == 0 else None,
            pause=None if run.paused_for is None else pause,
            paused_s=run.paused_s,
            stopping=run.preempted,
        )
