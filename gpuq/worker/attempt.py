"""One attempt, from its claim to its outcome."""

import os
import secrets
import shutil
import signal
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress

from gpuq.attempts import AttemptFiles, Claim, Stage
from gpuq.caps.environment import job_environment
from gpuq.caps.peaks import read_peaks
from gpuq.machine.processes import ProcessId
from gpuq.policy.verdict import Exit, conclude, cut_short
from gpuq.receipt import closing_lines, opening_lines
from gpuq.records.handover import Brief, Launch, Outcome
from gpuq.records.job import Result, Stop
from gpuq.records.states import Reason
from gpuq.records.usage import Usage
from gpuq.worker.account import acting_as
from gpuq.worker.cgroup import JobCgroup
from gpuq.worker.launch import NotStarted, launch
from gpuq.worker.link import NEWS, Link
from gpuq.worker.log import Log
from gpuq.worker.supervision import Supervisor

EXAMINATION_S = 3


def run_attempt(files: AttemptFiles, order: Launch, environment: Mapping[str, str] | None, link: Link) -> bool:
    """Returns whether the worker may take another."""
    offered = Claim(order.job.attempt_id, Stage.OFFERED)
    claim = files.advance(offered, Stage.CLAIMED, worker=ProcessId.own())
    if not claim:
        return True
    cgroup = JobCgroup.of_own_job()
    in_good_order = _Run(files, order, claim, link, cgroup).carry_out(environment)
    return in_good_order and (not cgroup or cgroup.remove())


class _Run:
    def __init__(self, files: AttemptFiles, order: Launch, claim: Claim, link: Link, cgroup: JobCgroup | None) -> None:
        self._files, self._order, self._claim, self._link = files, order, claim, link
        self._job, self._cgroup = order.job, cgroup
        self._brief = Brief()
        self._log: Log | None = None
        self._peaks_folder = f"/tmp/gpuq-peaks-{secrets.token_hex(8)}"

    def carry_out(self, environment: Mapping[str, str] | None) -> bool:
        try:
            self._open_files()
            leader = None if self._reread_brief().stop else self._launch(environment)
        except NotStarted as error:
            self._brief = self._brief.but(stop=Stop(reason=Reason.NOT_STARTED, message=str(error)))
            leader = None
        if leader is None:
            assert self._brief.stop
            self._finish(cut_short(self._job, self._brief.stop, 0), Usage(), time.time())
            return True
        return self._supervise(leader)

    def _as_user(self) -> AbstractContextManager[None]:
        return acting_as(self._job.account, self._job.command.umask)

    def _reread_brief(self) -> Brief:
        self._brief = self._files.read_brief(self._claim.id) or self._brief
        return self._brief

    def _open_files(self) -> None:
        try:
            with self._as_user():
                self._log = Log(self._job)
                self._log.add(opening_lines(self._job))
                with suppress(OSError):  # the job then has no framework figure
                    os.mkdir(self._peaks_folder, 0o700)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise NotStarted(f"its log {self._job.log} cannot be written: {cause}") from None

    def _launch(self, submitted: Mapping[str, str] | None) -> int:
        job, attempt = self._job, self._job.attempt
        if submitted is None:
            raise NotStarted(f"its environment is no longer stored: run `gpuq rerun {job.id}`")
        environment = job_environment(
            submitted,
            gpus=attempt.gpus,
            capacities_mib=attempt.capacities_mib,
            reserved_mib=attempt.reserved_mib,
            may_share=job.resources.auto_mem,
            context_mib=self._order.context_mib,
            peaks_folder=self._peaks_folder,
            uuids=self._order.uuids,
        )
        environment |= job.variables | {"GPUQ_JOB_ID": str(job.id), "GPUQ_ATTEMPT": str(len(job.attempts))}
        assert self._log
        try:
            if self._cgroup:
                self._cgroup.create(job.resources.ram_mib)
            return launch(job, environment, self._log.descriptor, self._enter)
        except OSError as error:
            raise NotStarted(f"no process could be made for it: {error.strerror}") from None
        finally:
            self._claim = self._files.claims().get(self._claim.id, self._claim)

    def _enter(self) -> None:
        # In this order, since a tiny RAM limit can kill the process as it enters.
        self._mark_launched()
        if self._cgroup:
            self._cgroup.enter()

    def _mark_launched(self) -> None:
        """The job's own process does this, so a claim that its dead worker left can safely be offered again."""
        if not self._files.advance(self._claim, Stage.LAUNCHED, leader=ProcessId.own()):
            raise NotStarted("it was given to another worker")

    def _supervise(self, leader: int) -> bool:
        job = self._job
        supervisor = Supervisor(leader, self._reread_brief, self._order.grace_s, job.resources.ram_mib, self._cgroup)
        code = supervisor.watch(self._brief)
        ended_at = time.time()
        assert self._log
        with self._as_user():
            log_tail = self._log.tail() if code else ""
            framework = read_peaks(self._peaks_folder)
        exit = Exit(code=code, seconds=supervisor.seconds, stop=supervisor.stop, log_tail=log_tail)
        usage = self._reread_brief().usage.but(cpu_s=supervisor.cpu_s, framework=framework)
        result = conclude(job, exit, self._brief, usage)
        if code and not exit.stop and job.attempt.gpus:
            self._record(Outcome(ended_at=ended_at, result=result, usage=usage), Stage.FAILING)
            self._await_examination()
            result = conclude(job, exit, self._brief, usage)
        self._finish(result, usage, ended_at)
        return not supervisor.terminated

    def _await_examination(self) -> None:
        """The daemon's last reading is older than the failure, and may not show its cause."""
        deadline = time.monotonic() + EXAMINATION_S
        while not self._reread_brief().examined and (left_s := deadline - time.monotonic()) > 0:
            signal.sigtimedwait({signal.SIGUSR1}, left_s)

    def _finish(self, result: Result, usage: Usage, ended_at: float) -> None:
        if self._log:
            attempt = self._job.attempt.but(result=result, usage=usage, ended_at=ended_at, notes=self._brief.notes)
            with self._as_user():
                self._log.add(closing_lines(self._job.with_attempt(attempt), ended_at, self._order.context_mib))
                self._log.close()
                shutil.rmtree(self._peaks_folder, ignore_errors=True)
        self._record(Outcome(ended_at=ended_at, result=result, usage=usage), Stage.ENDED)
        # After the wake-up, so that the next job does not wait for the disk.
        self._files.sync(self._claim)

    def _record(self, outcome: Outcome, stage: Stage) -> None:
        while True:
            try:
                self._files.write_outcome(self._claim, outcome)
                self._claim = self._files.advance(self._claim, stage) or self._claim
                break
            except FileNotFoundError:
                break  # The home was deleted, and there is nobody to tell.
            except OSError:
                time.sleep(1)  # A copy-on-write disk needs free space even to overwrite.
        self._link.tell(NEWS)
