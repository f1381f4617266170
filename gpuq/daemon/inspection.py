"""What each sample means for the running jobs: their usage, who is over, and who is to blame for a failure."""

import time
from collections.abc import Sequence

from gpuq.daemon.configuration import Configuration
from gpuq.daemon.run import Run
from gpuq.daemon.runs import Runs
from gpuq.machine.reading import SILENT
from gpuq.machine.survey import Survey
from gpuq.policy.metering import add_sample
from gpuq.policy.overuse import Overuse, crowded_by, overuses
from gpuq.policy.verdict import more_memory
from gpuq.records.job import Stop
from gpuq.records.states import Reason
from gpuq.records.usage import Sample
from gpuq.store.samples import SampleFiles
from gpuq.units import format_size

# A longer gap between samples means that nobody was watching.
LONGEST_GAP_S = 10
# A job takes a moment to die of an allocation that failed, and the culprit may be gone by then.
BLAME_LASTS_S = 15


def watched_s(gap_s: float, configuration: Configuration) -> float:
    """How much of the time since the last sample the next one stands for."""
    return min(gap_s, LONGEST_GAP_S + configuration.settings.host.sample_every_s)


class Inspector:
    def __init__(self, runs: Runs, configuration: Configuration, samples: SampleFiles) -> None:
        self._runs, self._configuration, self._samples = runs, configuration, samples

    def inspect(self, survey: Survey, failing: Sequence[Run]) -> None:
        """`failing` had failed before the reading began."""
        runs, now = self._runs.all, time.monotonic()
        for run in runs:
            run.shares = survey.shares.get(run.job.id, {})
        running = [run.as_running(self._configuration.settings.jobs.warm_after_s) for run in runs]
        idle_percent = self._configuration.settings.scheduling.idle_outsider_percent
        for run, job in zip(runs, running, strict=True):
            if culprit := crowded_by(job, survey.cards, running, idle_percent):
                run.crowded_at = now
            elif now - run.crowded_at < BLAME_LASTS_S:
                culprit = run.brief.crowded_by
            self._meter(run, survey, now, culprit)
        over = {overuse.job: overuse for overuse in overuses(survey.cards, running)}
        for run in runs:
            # One sample can catch a process as it comes or goes.
            if run.overusing and run.job.id in over and not run.job.attempt.stop:
                self._evict(run, over[run.job.id])
            run.overusing = run.job.id in over
        for run in failing:
            if run.job.id in self._runs.by_job:
                self._runs.tell(run, examined=True, gpu_fault=_gpu_fault(run, survey))

    def _meter(self, run: Run, survey: Survey, now: float, culprit: str | None) -> None:
        # The wait for a worker, and for its word of the end, is the queue's time and not the job's idleness.
        there = (run.had_members and run.members) or any(share.mib for share in run.shares.values())
        seconds = watched_s(now - run.sampled_at, self._configuration) if there else 0
        run.sampled_at, run.had_members = now, bool(run.members)
        cpu_s = sum(process.cpu_s for process in run.members)
        usage = add_sample(run.brief.usage, run.job.attempt.gpus, run.shares, seconds, run.ram_mib, cpu_s)
        self._runs.brief(run, usage=usage, crowded_by=culprit)
        long_idle = usage.idle_s >= self._configuration.settings.jobs.idle_after_s
        if long_idle and "idle" in run.job.command.notify and not run.brief.idle:
            self._runs.tell(run, idle=True)
        at = time.time()
        rows = [
            Sample(
                at,
                seconds,
                gpu.index,
                share.mib,
                gpu.used_mib,
                gpu.total_mib,
                share.util,
                gpu.util,
                gpu.memory_util,
            )
            for gpu in survey.reading.gpus
            if (share := run.shares.get(gpu.index))
        ]
        if rows and there:
            self._samples.append(run.job.id, rows)

    def _evict(self, run: Run, overuse: Overuse) -> None:
        job = run.job
        held = f"held {format_size(overuse.used_mib)} of GPU {overuse.card}"
        if overuse.reserved_mib:
            held += f" against {format_size(overuse.reserved_mib)} reserved"
            remedy = more_memory(job, run.brief.usage)
        else:
            held += ", which it was not given"
            remedy = "use only the GPUs in CUDA_VISIBLE_DEVICES"
        victims = ", ".join(map(str, overuse.victims))
        message = f"{held}, and job {victims} needed that room: {remedy}"
        self._runs.stop(run, Stop(reason=Reason.OVER_RESERVATION, message=message))
        for victim in overuse.victims:
            note = f"{job.account.name}'s job {job.id} {held}, and was stopped to leave this job its room"
            self._runs.note(self._runs.by_job[victim], note)


def _gpu_fault(run: Run, survey: Survey) -> str | None:
    reading = survey.reading
    if reading == SILENT:
        return None  # the sampler may just have been killed, and a restart can overwrite the job's results
    if reading.problem:
        # A job that had the driver open carries on through an upgrade, so its failure is its own.
        return None if run.brief.usage.peak_mem_mib else reading.problem
    for card in survey.cards:
        if card.unavailable and card.index in run.job.attempt.gpus:
            return f"GPU {card.index} failed under it: {card.unavailable}"
    return None
