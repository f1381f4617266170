"""A machine in virtual time, driven the way that the daemon drives the policy."""

from dataclasses import replace
from itertools import count
from typing import Any

from gpuq.models.request import Resources
from gpuq.models.settings import Scheduling
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.capacity import as_running
from gpuq.scheduler.estimator import Estimator, RunStats, signature_of
from gpuq.scheduler.explain import explain
from gpuq.scheduler.fairshare import advanced
from gpuq.scheduler.plan import finished_round, plan
from gpuq.scheduler.snapshot import (
    Booking,
    Card,
    Explanation,
    Outsider,
    Pause,
    Plan,
    RecentUse,
    RunningJob,
    Snapshot,
    Start,
    WaitingJob,
)

G = 1024
CAPACITY = 11172
MINUTE = 60
HOUR = 3600
DAY = 86400


def card(index: int, **changes: Any) -> Card:
    return replace(Card(index=index, uuid=str(index), name="GTX 1080 Ti", capacity_mib=CAPACITY), **changes)


def outsider(mib: int, util: int = 0) -> tuple[Outsider]:
    return (Outsider(user="eve", what="python", pid=77, mib=mib, util=util),)


class Lab:
    def __init__(self, gpus: int = 4, **rules: Any) -> None:
        self.cards = [card(index) for index in range(gpus)]
        self.rules = Scheduling.model_validate(rules)
        self.running: dict[int, RunningJob] = {}
        self.backlog = Backlog()
        self.estimator = Estimator()
        self.recent = RecentUse()
        self.paused: str | None = None
        self.bookings: list[Booking] = []
        self.plan = Plan()
        self.now = 0.0
        self._ids = count(1)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            cards=self.cards,
            running=list(self.running.values()),
            backlog=self.backlog,
            estimator=self.estimator,
            recent=self.recent,
            bookings=self.bookings,
            rules=self.rules,
            cores=2,
            ram_mib=64 * G,
            paused=self.paused,
        )

    def submit(self, user: str = "ann", command: str | None = None, **fields: Any) -> int:
        """`fields` are those of Resources and of Waiting. With no command, it is a program never seen."""
        job_id = next(self._ids)
        asked = {name: fields.pop(name) for name in Resources.model_fields if name in fields}
        signature = signature_of(user, "/", (command or f"job{job_id}.py").split())
        self.backlog.add(
            WaitingJob(
                id=job_id, user=user, resources=Resources(**asked), signature=signature, since=self.now, **fields
            )
        )
        return job_id

    def step(self) -> dict[int, Start]:
        """Carries out the plan, whose pauses and preemptions take effect at `settle`."""
        self.plan = plan(self.snapshot(), self.now)
        for job_id, mib in self.plan.sizes.items():
            self.observe(job_id, reserved_mib=mib)
        for job_id, for_job in self.plan.pauses.items():
            self.observe(job_id, pause=Pause(for_job=for_job, began_at=self.now))
        for job_id in self.plan.resumes:
            self.observe(job_id, pause=None)
        for job_id in self.plan.preemptions:
            self.observe(job_id, stopping=True)
        starts = {start.job: start for start in self.plan.starts}
        for job_id, start in starts.items():
            job = self.backlog[job_id]
            self.running[job_id] = as_running(job, start.gpus, start.reserved_mib, self.now, start.short)
            self.backlog.remove(job_id)
        self.wait(0)
        return starts

    def settle(self) -> dict[int, Start]:
        for job in list(self.running.values()):
            if job.stopping:
                del self.running[job.id]
            elif job.pause:
                self.observe(job.id, pause=replace(job.pause, held_mib=dict.fromkeys(job.gpus, job.resting_mib)))
        return self.step()

    def start(self, user: str = "ann", command: str | None = None, **fields: Any) -> Start:
        job_id = self.submit(user, command, **fields)
        return self.step()[job_id]

    def occupy(self, gpu: int, util: float | None = None, **fields: Any) -> int:
        job_id = self.start("bob", gpu_ids=(gpu,), **fields).job
        if util is not None:
            self.observe(job_id, util={gpu: util})
        return job_id

    def observe(self, job_id: int, **readings: Any) -> None:
        self.running[job_id] = replace(self.running[job_id], **readings)

    def wait(self, seconds: float) -> None:
        self.now += seconds
        self.recent = advanced(self.recent, self.cards, list(self.running.values()), self.now, self.rules)
        for job in list(self.running.values()):
            if job.pause:
                self.observe(job.id, paused_s=job.paused_s + seconds)

    def end(self, job_id: int) -> None:
        job = self.running.pop(job_id)
        seconds = self.now - job.started_at
        self.estimator.learn(RunStats(signature=job.signature, gpus=len(job.gpus), seconds=seconds, succeeded=True))

    def remember(self, command: str, user: str = "ann", **figures: Any) -> None:
        figures = {"gpus": 1, "seconds": 1000, "succeeded": True} | figures
        self.estimator.learn(RunStats(signature=signature_of(user, "/", command.split()), **figures))

    def explain(self, job_id: int) -> Explanation:
        return explain(finished_round(self.snapshot(), self.now), [job_id], detail=True)[job_id]
