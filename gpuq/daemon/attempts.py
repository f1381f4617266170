"""Running attempts: offers them to workers, and settles their records from the files and the process table."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpuq.containers.running import JobContainers
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.postponed import Postponed
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.scheduler_inputs import run_stats_of, signature
from gpuq.errors import Refused
from gpuq.execution import private_folder
from gpuq.execution.attempt_files import AttemptFiles, Stage, StageFile
from gpuq.execution.cgroup import JobCgroup
from gpuq.execution.exit_classification import Exit, classify_exit, cut_short, killed_after_grace
from gpuq.execution.processes import ATTACHED_KINDS, JobProcesses
from gpuq.execution.supervisor import Supervisor
from gpuq.host.processes import ProcessId, ProcessTable, boot_id
from gpuq.models import lifecycle
from gpuq.models.attempt_files import KNOWN_ORDERS, ControlFile, LaunchFile, ResultFile
from gpuq.models.job import Attempt, Job, Result, Stop
from gpuq.models.states import Reason, State
from gpuq.models.usage import FrameworkPeak, Usage
from gpuq.scheduler.admission import suits
from gpuq.scheduler.estimator import Estimator, RunStats
from gpuq.scheduler.snapshot import Card, Start
from gpuq.units import format_size

# An offer that nobody has claimed by now was in the hands of a worker that died or hangs.
REPEAT_OFFER_S = 3
MAX_NOTES = 5
# So that the control file stays within the space that was taken for it.
MAX_ROOTS = 32
# How long after the grace a client may still report how its stopped command ended.
REPORT_S = 2
# A job whose process has lived this long is past the point at which its start can fail.
STARTED_AFTER_S = 1
RESIZED = "; cut to "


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
        pause_folder: Path | None = None,
    ) -> None:
        self._files, self._job_table, self._journal = files, job_table, journal
        self._configuration, self._estimator = configuration, estimator
        self._preload, self._pause_folder = preload, pause_folder
        self.table = ProcessTable()
        self.by_job: dict[int, RunningAttempt] = {}
        self._events = events
        self._postponed = Postponed(job_table)

    @property
    def all(self) -> list[RunningAttempt]:
        return list(self.by_job.values())

    @property
    def offers_open(self) -> bool:
        return any(run.claim.stage is Stage.OFFERED for run in self.by_job.values())

    def recover(self, last_stored_id: int) -> None:
        """Takes over from an earlier daemon."""
        claims = self._files.claims()
        for claim in claims.values():
            if claim.stage is not Stage.OFFERED and (launch := self._files.read_launch(claim.id)):
                self._restore(launch.job, last_stored_id)
        for job in self._job_table.running():
            # With no file at all, it is settled as one that ended and left no result.
            claim = claims.pop(job.attempt_id, StageFile(job.attempt_id, Stage.ENDED))
            control = self._files.read_control(job.attempt_id) or ControlFile()
            settings = self._configuration.settings.jobs
            launch = self._files.read_launch(job.attempt_id) or LaunchFile(
                job=job, grace_s=job.grace_s or settings.grace_s, context_mib=settings.context_mib
            )
            if not launch.pause_file:  # with its order removed, it goes on once its room is free
                control = control.but(pausing=None)
            run = self._add(job, claim, control, launch)
            if job.attempt.boot_id != boot_id():
                self._settle(run, self._files.read_result(run.claim) or self._lost(run, "the machine went down"))
            else:
                self._tell_terms(run)
                if run.claim.stage is Stage.OFFERED:
                    self._offer_again(run)
        for claim in claims.values():
            self._files.remove(claim.id, claim)

    def _restore(self, launched: Job, last_stored_id: int) -> None:
        """A damaged Redis file can lose the record of a start, and the job must not run twice."""
        self._job_table.single_out([launched.id])
        known = self._job_table.record(launched.id)
        if known.attempt_number < launched.attempt_number if known else launched.id > last_stored_id:
            self._job_table.put(launched)

    def start(self, start: Start, cards: Sequence[Card], now: float, allowance_file: str | None) -> None:
        by_index = {card.index: card for card in cards}
        resources = self._job_table.jobs[start.job].resources
        sizes = sorted(card.capacity_mib for card in cards if card.capacity_mib and suits(resources, card))
        attempt = Attempt(
            gpus=start.gpus,
            capacities_mib=tuple(by_index[index].capacity_mib for index in start.gpus),
            reserved_mib=start.reserved_mib,
            suitable_mib=(sizes[0], sizes[-len(start.gpus)]) if start.gpus else None,
            why=start.why,
            short=start.short,
            boot_id=boot_id(),
            started_at=now,
        )
        job = lifecycle.started(self._job_table.jobs[start.job], attempt)
        settings = self._configuration.settings.jobs
        # A job in a paused job's room can run out of memory before the first sample sees that it shares a card.
        shared = any(set(start.gpus).intersection(run.job.attempt.gpus) for run in self.all)
        control = ControlFile(time_s=job.resources.time_s, usage=Usage(shared=shared))
        waited_s = now - job.trouble.since if job.trouble else 0
        launch = LaunchFile(
            job=job,
            grace_s=job.grace_s or settings.grace_s,
            log_limit_mib=settings.log_limit_mib,
            may_wait=waited_s < settings.start_patience_s and job.sweep not in self._postponed.sweeps_given_up,
            context_mib=self._estimator.program(signature(job)).context_mib or settings.context_mib,
            uuids=tuple(by_index[index].uuid for index in start.gpus),
            cuda_names=tuple(by_index[index].cuda_name or str(index) for index in start.gpus),
            preload=self._preload,
            allowance_file=allowance_file,
            started_monotonic_s=time.monotonic(),
            known_orders=KNOWN_ORDERS,
            pause_file=str(self._pause_folder / job.attempt_id) if self._pause_folder else None,
        )
        self._add(job, self._files.offer(launch, control), control, launch)
        self._job_table.put(job)

    def _add(self, job: Job, claim: StageFile, control: ControlFile, launch: LaunchFile) -> RunningAttempt:
        seen = [ProcessId(*root) for root in control.processes]
        if job.holder and job.command.attached:
            kind, client = ATTACHED_KINDS[job.command.attached], ProcessId(*job.holder)
            processes: JobProcesses = kind(self.table, client, job.account.uid, launch.peaks_folder, seen)
        else:
            processes = JobProcesses(self.table, seen=seen)
        processes.containers = JobContainers(launch.peaks_folder, job.account.uid)
        run = self.by_job[job.id] = RunningAttempt(
            job=job,
            signature=signature(job),
            claim=claim,
            control=control,
            launch=launch,
            processes=processes,
            started_at=launch.started_monotonic_s or time.monotonic() - job.attempt.seconds(time.time()),
        )
        self._note_stage(run, claim)
        return run

    def is_running(self, run: RunningAttempt) -> bool:
        """For one that was kept across an `await`. Its job may be on its next attempt by now."""
        return self.by_job.get(run.job.id) is run

    def edits_of(self, run: RunningAttempt) -> tuple[int, ...]:
        return self._files.read_edits(run.claim)

    def amend(self, run: RunningAttempt, job: Job) -> None:
        run.job = job
        self._job_table.put(job)
        self._tell_terms(run)

    def resize(self, run: RunningAttempt, mib: int) -> None:
        attempt = run.job.attempt
        why = f"{attempt.why.partition(RESIZED)[0]}{RESIZED}{format_size(mib)} once it had shown its size"
        self.amend(run, run.job.with_attempt(attempt.but(reserved_mib=mib, why=why)))

    def _tell_terms(self, run: RunningAttempt) -> None:
        job = run.job
        self.tell(run, time_s=job.resources.time_s, retries=job.retries, stop=job.attempt.stop or run.control.stop)

    def stop(self, run: RunningAttempt, stop: Stop) -> None:
        """A cancel overrides an earlier stop, so that the job is not queued again."""
        _require(run, stop.reason)
        earlier = run.job.attempt.stop
        in_time = earlier and (earlier.reason, stop.reason) == (Reason.TIMEOUT, Reason.REQUEUED)
        if not earlier or in_time or stop.reason is Reason.CANCELLED:
            self.amend(run, run.job.with_attempt(run.job.attempt.but(stop=stop)))

    def preempt(self, run: RunningAttempt, message: str) -> None:
        """Stops it and queues it again. Every user can read `message`, such as "preempted for job 12"."""
        if run.understands(Reason.PREEMPTED):  # not known if its launch file was deleted
            self.stop(run, Stop(reason=Reason.PREEMPTED, message=message))

    def report_exit(self, run: RunningAttempt, code: int, framework: FrameworkPeak | None, error: str) -> None:
        """Takes a client's word of how its command ended. The job lasts until its last process has gone."""
        job, usage = run.job, run.control.usage.with_framework(framework)
        exit = Exit(code=code, seconds=run.seconds, stop=job.attempt.stop, log_tail=error)
        result = classify_exit(job, exit, run.control, usage)
        self.amend(run, job.with_attempt(job.attempt.but(result=result, usage=usage)))

    def note(self, run: RunningAttempt, note: str) -> None:
        self.save(run, notes=(*run.control.notes, note)[-MAX_NOTES:])

    def save(self, run: RunningAttempt, **changes: Any) -> None:
        """Writes the control file, without waking the worker."""
        if not self.is_running(run):  # its files are gone, and must not come back
            return
        run.control = run.control.but(**changes, processes=tuple(run.processes.roots()[:MAX_ROOTS]))
        with suppress(OSError):  # the next sample writes it again
            self._files.write_control(run.claim.id, run.control)

    def tell(self, run: RunningAttempt, **orders: Any) -> None:
        """Refuses an order that the attempt's worker would not understand."""
        for order in orders:
            _require(run, order)
        self.save(run, **orders)
        # A worker reads the control file once it has claimed, so the stage is looked up after the writing.
        self._note_stage(run, self._files.claims().get(run.claim.id))
        if run.claim.worker:
            run.claim.worker.signal(signal.SIGUSR1)

    def read_claims(self) -> None:
        claims = self._files.claims() if self.by_job else {}
        for run in self.by_job.values():
            self._note_stage(run, claims.get(run.claim.id))

    def _note_stage(self, run: RunningAttempt, claim: StageFile | None) -> None:
        run.claim = claim or run.claim
        if run.claim.leader and not run.supervisor:
            run.processes.parent, run.processes.leader = run.claim.worker, run.claim.leader

    def reconcile(self) -> None:
        """Brings every record up to date with the attempt files and the process table."""
        self.read_claims()
        for job in [job for job in self._job_table.waiting_attached.values() if not _client_lives(job)]:
            gone = Stop(reason=Reason.CANCELLED, message="its process ended")
            self._job_table.withdraw(job.id, cut_short(job, gone, 0))
        self._postponed.try_next()
        for run in self.all:
            if run.job.trouble and run.control.usage.peak_ram_mib and run.seconds > STARTED_AFTER_S:
                self._postponed.try_all_like(run.job)
                self.amend(run, run.job.but(trouble=None))
            if run.job.holder:
                self._supervise(run)
            elif run.claim.stage is Stage.OFFERED:
                self._await_claim(run)
            elif run.claim.stage is Stage.ENDED or not (run.claim.worker and run.claim.worker.alive):
                self._take_over(run)
            elif run.claim.stage is Stage.FAILING and not run.control.examined:
                self._events.failing()

    def _await_claim(self, run: RunningAttempt) -> None:
        if run.control.stop and (claim := self._files.advance(run.claim, Stage.ENDED)):
            run.claim = claim
            self._settle(run, self._cut_short(run, run.control.stop))
        elif self._journal.problem:
            run.offered_at = time.monotonic()
        elif time.monotonic() - run.offered_at > REPEAT_OFFER_S:
            # Twice, since a listing can miss a file that is being renamed.
            if run.claim.id in self._files.claims() or run.claim.id in self._files.claims():
                self._offer_again(run)
                self._events.unclaimed()
            else:  # a new stage file could have it launched twice
                self._settle(run, self._lost(run, "its attempt file was deleted before it was seen to start"))

    def _offer_again(self, run: RunningAttempt) -> None:
        run.offered_at = time.monotonic()
        with suppress(OSError):
            if not self._files.read_launch(run.claim.id):
                self._files.write_launch(run.launch)
        self._journal.changes.offers_to_repeat.append(run.claim.id)

    def _take_over(self, run: RunningAttempt) -> None:
        """Its worker has finished with it, or is dead."""
        if run.claim.stage is not Stage.ENDED:
            # The worker may have moved on between the listing and its death.
            self._note_stage(run, self._files.claims().get(run.claim.id))
        if run.claim.stage is Stage.CLAIMED:
            if claim := self._files.advance(run.claim, Stage.OFFERED, worker=None):
                run.claim = claim
                self._offer_again(run)
                return
            # Either the job's first process has just marked it as launched, or the file was deleted.
            self._note_stage(run, self._files.claims().get(run.claim.id))
        if result_file := self._files.read_result(run.claim):
            if run.supervisor and (stop := run.supervisor.stop):
                # With its stage file deleted the worker passed for dead, so it does not know who stopped the job.
                result = cut_short(run.job, stop, run.seconds).but(exit_code=result_file.result.exit_code)
                result_file = result_file.but(result=result)
            self._settle(run, result_file)
        else:
            run.processes.parent = None
            run.processes.cgroup = JobCgroup.of_worker(run.claim.worker) if run.claim.worker else None
            self._supervise(run)

    def _supervise(self, run: RunningAttempt) -> None:
        """For an attempt with no worker. Its GPUs stay taken until its processes are gone."""
        job, launch = run.job, run.launch
        supervisor = run.supervisor = run.supervisor or Supervisor(
            job, run.processes, launch.grace_s, launch.peaks_folder, lambda limit_mib: run.ram.mib > limit_mib
        )
        supervisor.step(run.control, run.seconds)
        if supervisor.stop and not job.attempt.stop:
            self.stop(run, supervisor.stop)
        attempt = run.job.attempt
        if _client_lives(job) and not attempt.result:
            # `gpuq run` reports how its command ended, also after a stop.
            reports = job.command.attached == "terminal" and run.seconds < supervisor.kill_at_s + REPORT_S
            if reports or not attempt.stop:
                return
        if run.processes.keep_the_job_running():
            if list(run.control.processes) != run.processes.roots()[:MAX_ROOTS]:
                self.save(run)
        else:
            self._settle(run, self._ending_without_worker(run))

    def _ending_without_worker(self, run: RunningAttempt) -> ResultFile:
        attempt, attached = run.job.attempt, run.job.command.attached
        if attached == "process" and not attempt.stop:
            result = Result(state=State.SUCCEEDED, exit_code=0)
        elif attached == "terminal" and attempt.result:
            result = attempt.result
        elif attached == "adopted" and (code := run.processes.exit_code()) is not None:
            exit = Exit(code=code, seconds=run.seconds, stop=attempt.stop)
            result = classify_exit(run.job, exit, run.control, run.control.usage)
        elif attached == "adopted":
            result = self._lost(run, "it has ended, but the kernel did not tell its exit code").result
        elif attached:
            result = self._lost(run, "`gpuq run` ended without reporting an exit code").result
        else:
            result = self._lost(run, "its worker was killed, so its exit code is not known").result
        if run.supervisor and run.supervisor.outlived_grace:
            result = killed_after_grace(result, run.launch.grace_s)
        usage = run.control.usage.with_framework(attempt.usage.framework)
        return ResultFile(ended_at=time.time(), result=result, usage=usage)

    def _lost(self, run: RunningAttempt, cause: str) -> ResultFile:
        return self._cut_short(run, run.job.attempt.stop or Stop(reason=Reason.LOST, message=cause))

    def _cut_short(self, run: RunningAttempt, stop: Stop) -> ResultFile:
        ended_at, seconds = time.time(), run.seconds
        if run.job.attempt.boot_id != boot_id():
            ended_at = max(run.job.attempt.started_at, self._files.last_written(run.claim.id))
            seconds = run.job.attempt.seconds(ended_at)
        return ResultFile(ended_at=ended_at, result=cut_short(run.job, stop, seconds), usage=run.control.usage)

    def _settle(self, run: RunningAttempt, result_file: ResultFile) -> None:
        job = run.job = lifecycle.with_ended_attempt(run.job, result_file, run.control.notes)
        del self.by_job[job.id]
        unfinished = run.supervisor or run.claim.stage is not Stage.ENDED
        if unfinished and not _client_lives(job):  # its worker or its client would have done it
            private_folder.remove_as(job.account, run.launch.peaks_folder)
        if run_stats := run_stats_of(run.timed_job):
            self._estimator.learn(run_stats)
            self._journal.changes.past_runs.append(run_stats)
        sweep = self._job_table.sweeps.get(job.sweep or 0)
        if waits := job.attempt.result is not None and job.attempt.result.again == "wait":
            self._job_table.postponed.add(job.id)
        elif job.trouble:
            self._postponed.try_all_like(job)
        if run_stats and job.sweep:
            self._postponed.sweeps_given_up.discard(job.sweep)
        self._job_table.put(lifecycle.after_attempt(job, held=sweep is not None and sweep.template.state is State.HELD))
        self._journal.after_commit(lambda: self._files.remove(run.claim.id, run.claim))
        if waits:  # the next try has the same attempt id, so the files of this one must be gone first
            self._journal.after_commit(lambda: self._postponed.add(job))
        self._events.ended(run, run_stats)


def _client_lives(job: Job) -> bool:
    return job.holder is not None and ProcessId(*job.holder).alive


def _require(run: RunningAttempt, order: str) -> None:
    if not run.understands(order):
        raise Refused(
            f"Job {run.job.id} started before gpuq was upgraded, so its worker does not know {str(order)!r}: "
            "let it end, or cancel it and run it again."
        )
