"""One attempt, from its claim to its outcome."""

import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress

from gpuq.caps.peaks import read_peaks
from gpuq.execution.attempt_files import AttemptFiles, Stage, StageFile
from gpuq.execution.cgroup import JobCgroup
from gpuq.execution.code import argv_to_run, find_changed
from gpuq.execution.environment import environment_for, own_port
from gpuq.execution.exit_classification import Exit, conclude, cut_short
from gpuq.execution.launch import NotStarted, acting_as, launch
from gpuq.execution.log import Log
from gpuq.execution.notifications import tell_of_end, tell_of_idleness, wants_to_hear
from gpuq.execution.receipt import closing_lines, opening_lines, uncapped_notes
from gpuq.execution.supervisor import EarlyWarning, Supervisor
from gpuq.host.processes import ProcessId
from gpuq.models.attempt_files import ControlFile, LaunchFile, ResultFile
from gpuq.models.job import Result, Stop
from gpuq.models.states import Reason
from gpuq.models.usage import Usage

EXAMINATION_S = 3
CUDA_CHECK_S = 60


def run_attempt(
    files: AttemptFiles, order: LaunchFile, environment: Mapping[str, str] | None, wake_daemon: Callable[[], None]
) -> bool:
    """Returns whether the worker may take another."""
    offered = StageFile(order.job.attempt_id, Stage.OFFERED)
    claim = files.advance(offered, Stage.CLAIMED, worker=ProcessId.own())
    if not claim:
        return True
    cgroup = JobCgroup.of_own_job()
    with own_port() as port:
        in_good_order = _Run(files, order, claim, wake_daemon, cgroup).carry_out(environment, port)
    return in_good_order and (not cgroup or cgroup.remove())


class _Run:
    def __init__(
        self,
        files: AttemptFiles,
        order: LaunchFile,
        claim: StageFile,
        wake_daemon: Callable[[], None],
        cgroup: JobCgroup | None,
    ) -> None:
        self._files, self._order, self._claim, self._wake_daemon = files, order, claim, wake_daemon
        self._job, self._cgroup = order.job, cgroup
        self._control = ControlFile()
        self._logs: list[Log] = []  # the log, then any file for errors alone
        self._changed: tuple[int, ...] = ()
        self._submitted: Mapping[str, str] = {}
        self._told_idle = False
        self._told_uncapped: tuple[str, ...] = ()
        self._peaks_folder = order.peaks_folder

    def carry_out(self, environment: Mapping[str, str] | None, port: int | None) -> bool:
        self._submitted = environment or {}
        try:
            self._open_files()
            leader = None if self._reread_control().stop else self._launch(environment, port)
        except NotStarted as error:
            self._control = self._control.but(stop=Stop(reason=Reason.NOT_STARTED, message=str(error)))
            leader = None
        if leader is None:
            assert self._control.stop
            self._finish(cut_short(self._job, self._control.stop, 0), Usage(), time.time())
            return True
        return self._supervise(leader)

    def _as_user(self) -> AbstractContextManager[None]:
        return acting_as(self._job.account, self._job.command.umask)

    def _reread_control(self) -> ControlFile:
        self._control = self._files.read_control(self._claim.id) or self._control
        return self._control

    def _follow_control(self) -> ControlFile:
        control = self._reread_control()
        if control.idle and not self._told_idle and not control.stop:
            self._told_idle = True
            tell_of_idleness(self._job, control.usage.idle_s, self._submitted, self._logs[0].descriptor)
        if control.uncapped:
            with self._as_user():
                self._tell_of_uncapped(control.usage)
        return control

    def _tell_of_uncapped(self, usage: Usage) -> None:
        untold = tuple(name for name in usage.uncapped if name not in self._told_uncapped)
        self._told_uncapped += untold
        self._logs[0].add(uncapped_notes(untold))

    def _open_files(self) -> None:
        job, path = self._job, self._job.log
        try:
            with self._as_user():
                for path in filter(None, (job.log, job.error_log)):
                    self._logs.append(Log(job, path))
                self._changed = find_changed(job.command.watched, job.submitted_at)
                self._logs[0].add(opening_lines(job, self._changed))
                with suppress(OSError):  # the job then has no framework figure
                    os.mkdir(self._peaks_folder, 0o700)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise NotStarted(f"its log {path} cannot be written: {cause}") from None
        if self._changed:
            self._files.write_edits(self._claim, self._changed)

    def _launch(self, submitted: Mapping[str, str] | None, port: int | None) -> int:
        job, command = self._job, self._job.command
        if submitted is None:
            raise NotStarted(f"its environment is no longer stored: run `gpuq rerun {job.id}`")
        # With copies, both look at the user's files.
        with self._as_user() if command.snapshot or command.script else nullcontext():
            for copy in filter(None, (command.script.path if command.script else None, command.snapshot)):
                if not os.path.exists(copy):
                    raise NotStarted(f"the copy of its code, {copy}, is gone: submit it again")
            environment = environment_for(self._order, submitted, port)
            job = job.but(command=command.but(argv=argv_to_run(command)))
        try:
            if self._cgroup:
                self._cgroup.create(job.resources.ram_mib)
            return launch(job, environment, (self._logs[0].descriptor, self._logs[-1].descriptor), self._enter)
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

    def _early_warning(self, leader: int) -> EarlyWarning | None:
        batch = self._job.command.batch
        if not (batch and (wanted := batch.signal)):
            return None

        def is_step(pid: int) -> bool:
            with self._as_user():
                return os.path.lexists(f"{self._peaks_folder}/step-{pid}")  # left by srun

        return EarlyWarning(wanted.number, wanted.before_s, (lambda pid: pid == leader) if wanted.to_shell else is_step)

    def _supervise(self, leader: int) -> bool:
        job = self._job
        grace_s, ram_mib = self._order.grace_s, job.resources.ram_mib
        supervisor = Supervisor(
            leader, self._follow_control, grace_s, ram_mib, self._cgroup, self._early_warning(leader)
        )
        code = supervisor.watch(self._control)
        ended_at = time.time()
        with self._as_user():
            log_tail = "\n".join(log.tail() for log in self._logs) if code else ""
            framework = read_peaks(self._peaks_folder, self._order.context_mib)
        exit = Exit(code=code, seconds=supervisor.seconds, stop=supervisor.stop, log_tail=log_tail)
        usage = self._reread_control().usage.but(cpu_s=supervisor.cpu_s).with_framework(framework)
        result = conclude(job, exit, self._control, usage)
        if code and not exit.stop and job.attempt.gpus:
            self._record(ResultFile(ended_at=ended_at, result=result, usage=usage), Stage.FAILING)
            self._await_examination()
            result = conclude(job, exit, self._control, usage)
        self._finish(result, usage, ended_at)
        return not supervisor.terminated

    def _await_examination(self) -> None:
        """The daemon's last reading is older than the failure, and may not show its cause."""
        began = time.monotonic()
        while not self._reread_control().examined:
            patience_s = CUDA_CHECK_S if self._control.checking_cuda else EXAMINATION_S
            if (left_s := began + patience_s - time.monotonic()) <= 0:
                return
            signal.sigtimedwait({signal.SIGUSR1}, left_s)

    def _finish(self, result: Result, usage: Usage, ended_at: float) -> None:
        attempt = self._job.attempt.but(result=result, usage=usage, ended_at=ended_at, notes=self._control.notes)
        receipt = closing_lines(self._job.with_attempt(attempt), ended_at)
        sender_log = None
        if wants_to_hear(self._job, result):
            sender_log = os.dup(self._logs[0].descriptor) if self._logs else os.open(os.devnull, os.O_WRONLY)
        if self._logs:
            with self._as_user():
                self._tell_of_uncapped(usage)
                self._logs[0].add(receipt)
                for log in self._logs:
                    log.close()
                shutil.rmtree(self._peaks_folder, ignore_errors=True)
        self._record(ResultFile(ended_at=ended_at, result=result, usage=usage), Stage.ENDED)
        # After the wake-up, so that the next job waits for neither.
        self._files.sync(self._claim)
        if sender_log is not None:
            tell_of_end(self._job, result.state, receipt, self._submitted, sender_log)
            with suppress(OSError):
                os.close(sender_log)

    def _record(self, result_file: ResultFile, stage: Stage) -> None:
        result_file = result_file.but(result=result_file.result.but(changed=self._changed))
        while True:
            try:
                self._files.write_result(self._claim, result_file)
                self._claim = self._files.advance(self._claim, stage) or self._claim
                break
            except FileNotFoundError:
                break  # The home was deleted, and there is nobody to tell.
            except OSError:
                time.sleep(1)  # A copy-on-write disk needs free space even to overwrite.
        self._wake_daemon()
