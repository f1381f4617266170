"""Running attempts: offers them to workers, and settles their records from the files and the process table."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gpuq.daemon.attached import AttachedRun, holder_lives
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.scheduler_inputs import run_stats_of, signature
from gpuq.execution.attempt_files import AttemptFiles, Stage, StageFile
from gpuq.execution.exit_classification import cut_short, timed_out
from gpuq.host.processes import ProcessTable, boot_id
from gpuq.models.attempt_files import ControlFile, LaunchFile, ResultFile
from gpuq.models.job import Attempt, Job, Result, Stop
from gpuq.models.states import Reason, State
from gpuq.scheduler.estimator import Estimator, RunStats
from gpuq.scheduler.snapshot import Card, Start

# An offer that nobody has claimed by now was in the hands of a worker that died or hangs.
REPEAT_OFFER_S = 3
MAX_NOTES = 5
# How long after the grace a client may still report how its stopped command ended.
REPORT_S = 2


class AttemptEvents(NamedTuple):
    ended: Callable[[RunningAttempt, RunStats | None], None]
    failing: Callable[[], None]  # a worker waits to hear whether someone else is to blame
    unclaimed: Callable[[], None]  # no worker has taken an offer for some time


class Attempts:
    def __init__(
        self,
        files: AttemptFiles,
        job_table: JobTable,
        journal: Journal,
        configuration: Configuration,
        estimator: Estimator,
        preload: str | None,
        events: AttemptEvents,
    ) -> None:
        self._files, self._job_table, self._journal = files, job_table, journal
        self._configuration, self._estimator = configuration, estimator
        self._preload = preload
        self.table = ProcessTable()
        self.by_job: dict[int, RunningAttempt] = {}
        self._events = events

    @property
    def all(self) -> list[RunningAttempt]:
        return list(self.by_job.values())

    @property
    def offers_open(self) -> bool:
        return any(run.claim.stage is Stage.OFFERED for run in self.by_job.values())

    def adopt(self, last_stored_id: int) -> None:
        """Takes over from an earlier daemon."""
        claims = self._files.claims()
        for claim in claims.values():
            if claim.stage is not Stage.OFFERED and (launch := self._files.read_launch(claim.id)):
                self._restore(launch.job, last_stored_id)
        for job in [job for job in self._job_table.jobs.values() if job.state is State.RUNNING]:
            # With no file at all, it is settled as one that ended and left no outcome.
            claim = claims.pop(job.attempt_id, StageFile(job.attempt_id, Stage.ENDED))
            control = self._files.read_control(job.attempt_id) or ControlFile()
            run = self._add(job, claim, control, self._files.read_launch(job.attempt_id))
            if job.attempt.boot_id != boot_id():
                self._settle(run, self._files.read_result(run.claim) or self._lost(run, "the machine went down"))
            else:
                self._tell_terms(run)
                if run.claim.stage is Stage.OFFERED:
                    self._journal.changes.offers_to_repeat.append(run.claim.id)
        for claim in claims.values():
            self._files.remove(claim.id, claim)

    def _restore(self, launched: Job, last_stored_id: int) -> None:
        """A damaged Redis file can lose the record of a start, and the job must not run twice."""
        self._job_table.single_out([launched.id])
        known = self._job_table.jobs.get(launched.id)
        if len(known.attempts) < len(launched.attempts) if known else launched.id > last_stored_id:
            self._job_table.put(launched)

    def start(self, start: Start, cards: Sequence[Card], now: float) -> None:
        by_index = {card.index: card for card in cards}
        attempt = Attempt(
            gpus=start.gpus,
            capacities_mib=tuple(by_index[index].capacity_mib for index in start.gpus),
            reserved_mib=start.reserved_mib,
            why=start.why,
            boot_id=boot_id(),
            started_at=now,
        )
        job = self._job_table.jobs[start.job]
        job = job.but(state=State.RUNNING, attempts=(*job.attempts, attempt), front=False)
        settings = self._configuration.settings.jobs
        control = ControlFile(time_s=job.resources.time_s)
        launch = LaunchFile(
            job=job,
            grace_s=settings.grace_s,
            context_mib=self._estimator.program(signature(job)).context_mib or settings.context_mib,
            uuids=tuple(by_index[index].uuid for index in start.gpus),
            cuda_names=tuple(by_index[index].cuda_name or str(index) for index in start.gpus),
            preload=self._preload,
        )
        self._add(job, self._files.offer(launch, control), control, launch)
        self._job_table.put(job)

    def _add(self, job: Job, claim: StageFile, control: ControlFile, launch: LaunchFile | None) -> RunningAttempt:
        run = self.by_job[job.id] = (AttachedRun if job.holder else RunningAttempt)(
            job=job, signature=signature(job), claim=claim, control=control, launch=launch
        )
        return run

    def edits_of(self, run: RunningAttempt) -> tuple[int, ...]:
        return self._files.read_edits(run.claim)

    def amend(self, run: RunningAttempt, job: Job) -> None:
        run.job = job
        self._job_table.put(job)
        self._tell_terms(run)

    def _tell_terms(self, run: RunningAttempt) -> None:
        job = run.job
        self.tell(run, time_s=job.resources.time_s, retries=job.retries, stop=run.control.stop or job.attempt.stop)

    def stop(self, run: RunningAttempt, stop: Stop) -> None:
        """A cancel overrides an earlier stop, so that the job is not queued again."""
        if not run.job.attempt.stop or stop.reason is Reason.CANCELLED:
            self.amend(run, run.job.with_attempt(run.job.attempt.but(stop=stop)))

    def note(self, run: RunningAttempt, note: str) -> None:
        self.control(run, notes=(*run.control.notes, note)[-MAX_NOTES:])

    def control(self, run: RunningAttempt, **changes: Any) -> None:
        run.control = run.control.but(**changes)
        with suppress(OSError):  # the next sample writes it again
            self._files.write_control(run.claim.id, run.control)

    def tell(self, run: RunningAttempt, **changes: Any) -> None:
        """A worker reads the control file once it has claimed, so the claim is looked up after the writing."""
        self.control(run, **changes)
        run.claim = self._files.claims().get(run.claim.id, run.claim)
        if run.claim.worker:
            run.claim.worker.signal(signal.SIGUSR1)

    def read_claims(self) -> None:
        claims = self._files.claims() if self.by_job else {}
        for run in self.by_job.values():
            run.claim = claims.get(run.claim.id, run.claim)

    def reconcile(self) -> None:
        self.read_claims()
        for job in [job for job in self._job_table.waiting_attached.values() if not holder_lives(job)]:
            self._job_table.withdraw(
                job.id, cut_short(job, Stop(reason=Reason.CANCELLED, message="its process ended"), 0)
            )
        for run in self.all:
            if isinstance(run, AttachedRun):
                self._follow_attached(run)
            elif run.claim.stage is Stage.OFFERED:
                self._follow_offer(run)
            elif run.claim.stage is Stage.ENDED or not (run.claim.worker and run.claim.worker.alive):
                self._follow_without_worker(run)
            elif run.claim.stage is Stage.FAILING and not run.control.examined:
                self._events.failing()

    def _follow_offer(self, run: RunningAttempt) -> None:
        if stop := run.control.stop:
            if claim := self._files.advance(run.claim, Stage.ENDED):
                run.claim = claim
                self._settle(run, self._cut_short(run, stop))
        elif self._journal.problem:
            run.offered_at = time.monotonic()
        elif time.monotonic() - run.offered_at > REPEAT_OFFER_S:
            self._offer_again(run)
            self._events.unclaimed()

    def _offer_again(self, run: RunningAttempt) -> None:
        run.offered_at = time.monotonic()
        self._journal.changes.offers_to_repeat.append(run.claim.id)

    def _follow_without_worker(self, run: RunningAttempt) -> None:
        if run.claim.stage is not Stage.ENDED:
            # The worker may have moved on between the listing and its death.
            run.claim = self._files.claims().get(run.claim.id, run.claim)
        if run.claim.stage is Stage.CLAIMED:
            if claim := self._files.advance(run.claim, Stage.OFFERED, worker=None):
                run.claim = claim
                self._offer_again(run)
        elif result_file := self._files.read_result(run.claim):
            self._settle(run, result_file)
        else:
            self._follow_orphans(run)

    def _follow_orphans(self, run: RunningAttempt) -> None:
        """The GPU stays taken until they are gone, and the daemon stands in for their worker."""
        run.orphaned = True
        self.table.refresh()
        run.find_members(self.table)
        self._keep_time(run)
        if run.members:
            self._enforce_stop(run)
        else:
            self._settle(run, self._lost(run, "its worker was killed, so its exit code is not known"))

    def _follow_attached(self, run: AttachedRun) -> None:
        self._keep_time(run)
        attempt = run.job.attempt
        if not (attempt.stop or attempt.result) and holder_lives(run.job):
            return
        self.table.refresh()
        run.find_members(self.table)
        if run.job.command.attached == "process":
            # It is never signalled. What it still holds is an outsider's from the next reading on.
            result = Result(state=State.SUCCEEDED, exit_code=0)
            if attempt.stop:
                result = cut_short(run.job, attempt.stop, 0)
        elif run.members or (
            not attempt.result and holder_lives(run.job) and time.monotonic() < run.kill_at + REPORT_S
        ):
            self._enforce_stop(run)
            return
        else:
            result = attempt.result or self._lost(run, "`gpuq run` ended without reporting an exit code").result
        usage = run.control.usage.with_framework(attempt.usage.framework)
        self._settle(run, ResultFile(ended_at=time.time(), result=result, usage=usage))

    def _keep_time(self, run: RunningAttempt) -> None:
        limit_s = run.control.time_s
        if limit_s and run.job.attempt.seconds(time.time()) >= limit_s:
            self.stop(run, timed_out(limit_s))

    def _enforce_stop(self, run: RunningAttempt) -> None:
        if run.control.stop and run.kill_at == math.inf:
            run.kill_at = time.monotonic() + self._configuration.settings.jobs.grace_s
            for process in run.members:
                process.id.signal(signal.SIGTERM)
                process.id.signal(signal.SIGCONT)
        elif time.monotonic() >= run.kill_at:
            run.kill_members()

    def _lost(self, run: RunningAttempt, cause: str) -> ResultFile:
        return self._cut_short(run, run.job.attempt.stop or Stop(reason=Reason.LOST, message=cause))

    def _cut_short(self, run: RunningAttempt, stop: Stop) -> ResultFile:
        now = time.time()
        if run.job.attempt.boot_id != boot_id():
            now = max(run.job.attempt.started_at, self._files.last_written(run.claim.id))
        result = cut_short(run.job, stop, run.job.attempt.seconds(now))
        return ResultFile(ended_at=now, result=result, usage=run.control.usage)

    def _settle(self, run: RunningAttempt, result_file: ResultFile) -> None:
        result, stop = result_file.result, run.job.attempt.stop
        if result.again and stop and stop.reason is Reason.CANCELLED:
            result = cut_short(run.job, stop, 0).but(exit_code=result.exit_code)
        job = run.job.with_attempt(
            run.job.attempt.but(
                ended_at=result_file.ended_at, usage=result_file.usage, result=result, notes=run.control.notes
            )
        )
        run.job = job
        del self.by_job[job.id]
        if run_stats := run_stats_of(job):
            self._estimator.learn(run_stats)
            self._journal.changes.past_runs.append(run_stats)
        if result.again:
            sweep = self._job_table.sweeps.get(job.sweep or 0)
            state = State.HELD if sweep and sweep.template.state is State.HELD else State.QUEUED
            self._job_table.put(job.but(state=state, front=result.reason is Reason.CROWDED_OUT))
        else:
            self._job_table.put(job.but(state=result.state, result=result, ended_at=result_file.ended_at))
        self._journal.after_commit(lambda: self._files.remove(run.claim.id, run.claim))
        self._events.ended(run, run_stats)
