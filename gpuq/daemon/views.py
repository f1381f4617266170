"""Jobs and sweeps, as a given caller may see them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.places import Places
from gpuq.daemon.scheduler import Scheduler
from gpuq.execution.receipt import advice_for, edit_notes, gpu_hours, pause_notes, shared_file_notes, uncapped_notes
from gpuq.models.attempt_files import RELEASED
from gpuq.models.job import NONE_DROPPED, Job, Result, Stub
from gpuq.models.lifecycle import FREE_REQUEUES, brief_requeues
from gpuq.models.states import Reason, State
from gpuq.models.sweep import Sweep
from gpuq.models.usage import Usage
from gpuq.models.views import AttemptView, JobLine, JobView, Shown, SweepView
from gpuq.scheduler.explain import explain
from gpuq.scheduler.plan import Round, finished_round
from gpuq.scheduler.snapshot import Explanation, Snapshot
from gpuq.text import count, name_gpus
from gpuq.units import format_duration


@dataclass
class Viewer:
    """It caches the time and the scheduler's snapshot, so it must not be kept across an `await`."""

    configuration: Configuration
    job_table: JobTable
    attempts: Attempts
    scheduler: Scheduler
    cluster: Cluster
    caller: Caller
    now: float = field(default_factory=time.time)

    @cached_property
    def snapshot(self) -> Snapshot:
        return self.scheduler.snapshot()

    @cached_property
    def round(self) -> Round:
        """What the scheduler would do now."""
        return finished_round(self.snapshot, self.now)

    @cached_property
    def places(self) -> Places:
        return Places(self.snapshot, self.now, self.job_table)

    def _place(self, job: Job | Stub | None) -> int | None:
        return self.places.of(job.id, job.sweep) if isinstance(job, Job) and job.state is State.QUEUED else None

    def _explain(self, ids: Iterable[int], detail: bool = False) -> dict[int, Explanation]:
        free = [job_id for job_id in ids if self.job_table.backlog.get(job_id)]
        return explain(self.round, free, detail) if free else {}

    def lines(self, jobs: Sequence[Job], with_places: bool = True) -> list[JobLine]:
        return [JobLine(**fields) for fields in self.line_fields(jobs, with_places)]

    def line_fields(self, jobs: Sequence[Job], with_places: bool = True) -> list[dict[str, Any]]:
        explanations = self._explain(job.id for job in jobs)
        return [
            self._public(job, explanations.get(job.id)) | {"place": self._place(job) if with_places else None}
            for job in jobs
        ]

    def shown(self, subject: Job | Sweep, detail: bool = True) -> Shown:
        if isinstance(subject, Sweep):
            return Shown(sweep=self.sweeps([subject], detail)[0])
        job = self._job(subject, self._explain([subject.id], detail).get(subject.id))
        return Shown(job=job.but(place=self._place(subject)) if detail else job)

    def attempts_of(self, job: Job) -> tuple[AttemptView, ...]:
        attempts = job.attempts
        if attempts and (run := self.attempts.by_job.get(job.id)):
            attempts = (*attempts[:-1], job.attempt.but(usage=run.control.usage))
        return tuple(
            AttemptView(
                number=number,
                started_at=attempt.started_at,
                ended_at=attempt.ended_at,
                gpus=attempt.gpus,
                reserved_mib=attempt.reserved_mib,
                peak_mem_mib=attempt.usage.peak_mem_mib,
                peak_partial=attempt.peak_is_partial(self.now),
            )
            for number, attempt in enumerate(attempts, job.attempt_number - len(attempts) + 1)
        )

    def _public(self, job: Job, explanation: Explanation | None) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "id": job.id,
            "user": job.account.name,
            "name": job.name,
            "state": job.state,
            "resources": job.resources,
            "submitted_at": job.submitted_at,
            "ended_at": job.ended_at,
            "attempt": job.attempt_number,
            "sweep": job.sweep,
            "host": None if job.needs_host else self.cluster.name,
        }
        if job.state.waiting:
            return fields | {"message": self._waits_for(job, explanation)}
        if job.result:
            message = self._ending(job, job.result)
            fields |= {"reason": job.result.reason, "exit_code": job.result.exit_code, "message": message}
        if job.attempts:
            attempt = job.attempt
            fields |= {"gpus": attempt.gpus, "reserved_mib": attempt.reserved_mib, "started_at": attempt.started_at}
            fields["peak_mem_mib"] = attempt.usage.peak_mem_mib
            fields["paused_s"] = attempt.usage.paused_s or None
            fields["peak_partial"] = attempt.peak_is_partial(self.now)
        if run := self.attempts.by_job.get(job.id):
            usage, shares = run.control.usage, run.shares.values()
            sizes = [share.mib for share in shares if share.mib is not None]
            utils = [share.util for share in shares if share.util is not None]
            fields["mem_mib"] = max(sizes, default=None)
            fields["util"] = round(sum(utils) / len(utils)) if utils else None
            fields["peak_mem_mib"] = usage.peak_mem_mib
            fields["peak_partial"] = usage.peak_is_partial(job.attempt.seconds(self.now))
            fields["idle_s"] = usage.idle_s if usage.idle_s >= self.configuration.settings.jobs.idle_after_s else None
            fields |= {"paused": run.paused, "paused_s": usage.paused_s or None}
            if job.attempt.stop:
                fields["message"] = f"stopping: {job.attempt.stop.message}"
            elif (pausing := run.control.pausing) and run.paused:
                # Once the job that it paused for has ended, another guest or an outsider is in its room.
                outlasted = pausing.for_job and not self.job_table.is_open(pausing.for_job)
                fields["message"] = (pausing.but(for_job=RELEASED) if outlasted else pausing).words
            elif run.orphaned:
                fields["message"] = "its worker was killed"
        return fields

    def _ending(self, job: Job, result: Result) -> str | None:
        # That message names the program, the folder or the log.
        private = result.reason is Reason.NOT_STARTED and not self.caller.may_see(job)
        return "it could not be started" if private else result.message

    def _waits_for(self, job: Job, explanation: Explanation | None) -> str:
        if job.state is State.QUEUED and (delay_s := (job.begin_at or 0) - self.now) > 0:
            hasty = brief_requeues(job) > FREE_REQUEUES
            return f"begins in {format_duration(max(1, delay_s))}" + ", as it keeps being requeued at once" * hasty
        if job.needs_host and job.state is State.QUEUED and not self.job_table.dependencies.unmet(job.id):
            return self.cluster.why_untaken(job, explanation.reason if explanation else None)
        if explanation:
            return explanation.reason
        if job.state is State.HELD and not job.held_by and job.attempts and job.attempt.held:
            return f"out of memory; held until `gpuq release {job.id}`"
        if job.state is State.HELD:
            return f"held by {job.held_by}" if job.held_by else f"held until `gpuq release {job.id}`"
        if job.id in self.job_table.suspended:
            return "its process is suspended: `fg` resumes it"
        if job.trouble and job.id in self.job_table.postponed:
            cause = job.trouble.message if self.caller.may_see(job) else "its files are out of reach"
            return f"{cause}; it starts when that is over"
        if unmet := self.job_table.dependencies.unmet(job.id):
            more = f" and {count(len(unmet) - 1, 'other')}" if len(unmet) > 1 else ""
            return f"after job {min(unmet)}{more}"
        return f"later in sweep {job.sweep}"

    def _job(self, job: Job, explanation: Explanation | None) -> JobView:
        fields = self._public(job, explanation)
        fields |= {
            "priority": job.priority,
            "front": job.front,
            "retries": job.retries,
            "after": job.after,
            "after_any": job.after_any,
            "after_failure": job.after_failure,
            "begin_at": job.begin_at,
            "continuations": job.continuations or 0,
            "signal": str(job.signal) if job.signal else None,
        }
        fields["attempts"] = self.attempts_of(job)
        fields["mine"] = self.caller.owns(job)
        if self.caller.may_see(job):
            log = None if job.command.attached else job.log
            fields |= {"argv": job.command.argv, "folder": job.command.folder, "log": log, "error_log": job.error_log}
        if explanation:
            fields |= {"holders": explanation.holders, "starts_at": explanation.starts_at}
            fields["instead"] = explanation.instead
        fields["earlier"] = [
            f"{format_duration(attempt.seconds(self.now))} on {name_gpus(attempt.gpus)}: {self._ending(job, result)}"
            for attempt in job.attempts
            if (result := attempt.result) and result.again
        ]
        if job.dropped:
            fields["earlier"].insert(0, f"{count(job.dropped.attempts, 'older attempt')}, no longer listed")
        if job.attempts and not job.state.waiting:
            fields |= self._receipt(job)
        return JobView(**fields)

    def _receipt(self, job: Job) -> dict[str, Any]:
        attempt = job.attempt
        if run := self.attempts.by_job.get(job.id):
            attempt = attempt.but(usage=run.control.usage, notes=run.control.notes)
        usage, dropped_s = attempt.usage, (job.dropped or NONE_DROPPED).gpu_s
        return {
            "placement": attempt.why,
            "framework": usage.framework and usage.framework.framework,
            "framework_peak_mib": usage.framework and usage.framework.tensors_mib,
            "mean_util": usage.mean_util,
            "peak_ram_mib": usage.peak_ram_mib,
            "cpu_s": usage.cpu_s,
            "gpu_hours": sum(gpu_hours(each, self.now) for each in (*job.attempts[:-1], attempt)) + dropped_s / 3600,
            "advice": advice_for(job, attempt, self.now),
            "notes": (
                *self._about_files(job, usage),
                *uncapped_notes(usage.uncapped),
                *attempt.notes,
                *pause_notes(usage),
            ),
        }

    def _about_files(self, job: Job, usage: Usage) -> list[str]:
        if not self.caller.may_see(job):
            return []
        changed = job.attempt.result.changed if job.attempt.result else ()
        if job.command.watched and (run := self.attempts.by_job.get(job.id)):
            changed = self.attempts.edits_of(run)
        notes = edit_notes(job, changed) + shared_file_notes(usage)
        if job.command.snapshot:
            notes.append(f"its code was copied at submit to {job.command.snapshot}")
        return notes

    def sweeps(self, sweeps: Sequence[Sweep], with_places: bool = True) -> list[SweepView]:
        members = {sweep.id: self.job_table.members_of(sweep.id) for sweep in sweeps}
        first_queued = {
            sweep_id: next((job for job in jobs if job.state is State.QUEUED), None)
            for sweep_id, jobs in members.items()
        }
        explanations = self._explain(job.id for job in first_queued.values() if job)
        views = []
        for sweep in sweeps:
            template, first = sweep.template, first_queued[sweep.id]
            counts = Counter(sweep.ended) + Counter({template.state: sweep.unmade})
            counts.update(job.state for job in members[sweep.id])
            if first:
                job = first.record if isinstance(first, Stub) else first
                message: str | None = self._waits_for(job, explanations.get(first.id))
            elif template.result:
                message = template.result.message
            else:
                message = self._waits_for(template, None) if template.state is State.HELD else None
            views.append(
                SweepView(
                    id=sweep.id,
                    user=template.account.name,
                    name=template.name,
                    state=sweep.result or next(s for s in (State.RUNNING, State.QUEUED, State.HELD) if counts[s]),
                    message=message,
                    resources=template.resources,
                    size=sweep.size,
                    counts=counts,
                    max_running=sweep.max_running,
                    place=self._place(first) if with_places else None,
                    submitted_at=template.submitted_at,
                    ended_at=sweep.ended_at,
                )
            )
        return views


type ViewerFor = Callable[[Caller], Viewer]
