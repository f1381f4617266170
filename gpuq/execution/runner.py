"""What a worker does with one attempt: claims it, launches it, supervises it and records its result."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from gpuq.caps.peaks import framework_peak, last_error, read_all_reports
from gpuq.containers.running import JobContainers
from gpuq.execution import private_folder
from gpuq.execution.attempt_files import AttemptFiles, Stage, StageFile
from gpuq.execution.background import POLL_S, Background
from gpuq.execution.cgroup import JobCgroup
from gpuq.execution.code import argv_to_run, find_changed
from gpuq.execution.environment import environment_for, own_port
from gpuq.execution.exit_classification import Exit, classify_exit, cut_short, killed_after_grace
from gpuq.execution.launch import STOP_SIGNAL, NotStarted, OutOfReach, acting_as, launch, not_started
from gpuq.execution.log import Log
from gpuq.execution.notifications import tell_of_end, tell_of_idleness, wants_to_hear
from gpuq.execution.processes import JobProcesses
from gpuq.execution.receipt import closing_lines, opening_lines, uncapped_notes
from gpuq.execution.supervisor import AWAITED_SIGNALS, SHUTDOWN_SIGNALS, Supervisor
from gpuq.host.processes import ProcessId, ProcessTable
from gpuq.models.attempt_files import ControlFile, LaunchFile, ResultFile
from gpuq.models.job import Result, Stop
from gpuq.models.states import Reason, State
from gpuq.models.usage import Usage
from gpuq.text import printable

EXAMINATION_S = 3
CUDA_CHECK_S = 60
LOG_CHECK_S = 2
MAX_NAMES = 8


def run_attempt(
    files: AttemptFiles, launch_file: LaunchFile, environment: Mapping[str, str] | None, wake_daemon: Callable[[], None]
) -> bool:
    """Returns whether the worker may take another."""
    offered = StageFile(launch_file.job.attempt_id, Stage.OFFERED)
    claim = files.advance(offered, Stage.CLAIMED, worker=ProcessId.own())
    if not claim:
        return True
    cgroup = JobCgroup.of_own_job()
    with own_port() as port:
        can_go_on = _Runner(files, launch_file, claim, wake_daemon, cgroup).run(environment, port)
    return can_go_on and (not cgroup or cgroup.remove())


class _Runner:
    def __init__(
        self,
        files: AttemptFiles,
        launch_file: LaunchFile,
        claim: StageFile,
        wake_daemon: Callable[[], None],
        cgroup: JobCgroup | None,
    ) -> None:
        self._files, self._launch_file, self._claim, self._wake_daemon = files, launch_file, claim, wake_daemon
        self._job, self._cgroup = launch_file.job, cgroup
        self._control = ControlFile()
        self._logs: list[Log] = []  # the log, then any file for errors alone
        self._changed: tuple[int, ...] = ()
        self._submitted: Mapping[str, str] = {}
        self._code: int | None = None  # of the first process; negative after a signal
        self._background: Background | None = None  # once the first process has succeeded and left others running
        self._notes: list[str] = []
        self._outlived_grace = False
        self._cpu_s = 0.0
        self._shutting_down = False
        self._told_idle = False
        self._told_uncapped: tuple[str, ...] = ()
        self._peaks_folder = launch_file.peaks_folder

    def run(self, environment: Mapping[str, str] | None, port: int | None) -> bool:
        self._submitted = environment or {}
        try:
            self._open_files()
            leader = None if self._reread_control().stop else self._launch(environment, port)
        except NotStarted as error:
            if isinstance(error, OutOfReach) and self._launch_file.may_wait:
                return self._wait_for_later(str(error))
            self._control = self._control.but(stop=Stop(reason=Reason.NOT_STARTED, message=str(error)))
            leader = None
        if leader is None:
            assert self._control.stop
            self._finish(cut_short(self._job, self._control.stop, 0), Usage(), time.time())
            return True
        return self._supervise(leader)

    def _wait_for_later(self, cause: str) -> bool:
        """It leaves no receipt, since it may try many times."""
        with suppress(OSError), self._as_user():
            for log in self._logs:
                log.close()
            private_folder.remove(self._peaks_folder)
        result = cut_short(self._job, Stop(reason=Reason.NOT_STARTED, message=cause), 0).but(again="wait")
        self._record(ResultFile(ended_at=time.time(), result=result, usage=Usage()), Stage.ENDED)
        return True

    def _as_user(self) -> AbstractContextManager[None]:
        return acting_as(self._job.account, self._job.command.umask)

    def _reread_control(self) -> ControlFile:
        self._control = self._files.read_control(self._claim.id) or self._control
        return self._control

    def _follow_control(self) -> None:
        control = self._reread_control()
        if control.idle and not self._told_idle and not control.stop:
            self._told_idle = True
            tell_of_idleness(self._job, control.usage.idle_s, self._submitted, self._logs[0].descriptor)
        if control.uncapped:
            with self._as_user():
                self._tell_of_uncapped(control.usage)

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
                    if job.command.batch:
                        os.mkdir(private_folder.scratch_folder(self._peaks_folder), 0o700)
        except (OSError, ValueError) as error:
            raise not_started(f"its log {path} cannot be written", error) from None
        if self._changed:
            self._files.write_edits(self._claim, self._changed)

    def _launch(self, submitted: Mapping[str, str] | None, port: int | None) -> int:
        job, command = self._job, self._job.command
        if submitted is None:
            raise NotStarted(f"its environment is no longer stored: run `gpuq rerun {job.id}`")
        # A copy of the code, and the folders on PATH, are the user's own, so they are looked up with their rights.
        with self._as_user():
            for copy in filter(None, (command.script.path if command.script else None, command.snapshot)):
                if not os.path.exists(copy):
                    raise OutOfReach(f"the copy of its code, {copy}, is out of reach, or is gone: submit it again")
            environment = environment_for(self._launch_file, submitted, port)
            job = job.but(command=command.but(argv=argv_to_run(command)))
        try:
            if self._cgroup:
                self._cgroup.create(job.resources.ram_mib)
            return launch(job, environment, (self._logs[0].descriptor, self._logs[-1].descriptor), self._enter)
        except OSError as error:
            raise not_started("no process could be made for it", error) from None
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
        exit = self._wait_for_all(leader)
        ended_at = time.time()
        with self._as_user():
            reports = read_all_reports(self._peaks_folder)
            if exit.code:
                exit = replace(exit, log_tail="\n".join(log.tail() for log in self._logs), error=last_error(reports))
        framework = framework_peak(reports, self._launch_file.context_mib)
        usage = self._reread_control().usage
        # A container's processes are not the worker's to reap, so only the daemon's samples have their time.
        usage = usage.but(cpu_s=max(self._cpu_s, usage.cpu_s)).with_framework(framework)
        result = classify_exit(job, exit, self._control, usage)
        if (exit.code or usage.ran_out) and not exit.stop and job.attempt.gpus:
            self._record(ResultFile(ended_at=ended_at, result=result, usage=usage), Stage.FAILING)
            self._await_examination()
            result = classify_exit(job, exit, self._control, usage)
        if self._outlived_grace:
            result = killed_after_grace(result, self._launch_file.grace_s)
        self._finish(result, usage, ended_at)
        return not self._shutting_down

    def _wait_for_all(self, leader: int) -> Exit:
        """Returns once every process of the job is gone."""
        began, cgroup = time.monotonic(), self._cgroup
        processes = JobProcesses(ProcessTable(), self._claim.worker)
        processes.leader, processes.cgroup = self._claim.leader, cgroup
        processes.containers = JobContainers(self._peaks_folder, self._job.account.uid)
        grace_s = self._launch_file.grace_s
        supervisor = Supervisor(self._job, processes, grace_s, self._peaks_folder, processes.is_over_ram)
        logs_due_s: float = LOG_CHECK_S
        while self._reap(leader) or processes.has_containers():
            now_s = time.monotonic() - began
            if now_s >= logs_due_s:
                logs_due_s = now_s + LOG_CHECK_S
                self._limit_logs()
            waiting = self._code == 0 and supervisor.kill_at_s == math.inf and self._waits_for(processes, now_s)
            if self._code is not None and not waiting:
                supervisor.terminate(None, now_s)
            pause_s = min(supervisor.step(self._control, now_s), POLL_S if waiting else logs_due_s - now_s)
            self._handle(signal.sigtimedwait(AWAITED_SIGNALS, pause_s), supervisor, time.monotonic() - began)
        self._limit_logs()
        # At shutdown the job can get its SIGTERM, and end, before the worker has looked at its own.
        self._handle(signal.sigtimedwait(SHUTDOWN_SIGNALS, 0), supervisor, time.monotonic() - began)
        assert self._code is not None
        stop = supervisor.stop or processes.killed_for_ram(self._job.resources.ram_mib)
        stop = stop or supervisor.warned
        self._outlived_grace = supervisor.outlived_grace
        name, code = (self._background and self._background.failure) or (None, self._code)
        return Exit(code=code, seconds=time.monotonic() - began, stop=stop, background=name)

    def _limit_logs(self) -> None:
        if limit_mib := self._launch_file.log_limit_mib:
            with self._as_user():
                for log in self._logs:
                    log.keep_within(limit_mib)

    def _waits_for(self, processes: JobProcesses, now_s: float) -> bool:
        """Whether what the first process left running may still be doing the job's work."""
        background = self._background = self._background or Background(now_s)
        members, seen_at_work = processes.find(), bool(background.working)
        background.expect_work(processes.containers.names() if processes.containers else {})
        if not background.is_at_work(members, self._reread_control().busy_on_gpu, now_s):
            for process in members:  # so that the way they take the SIGTERM does not fail the job
                background.working.pop(process.id.pid, None)
            if members:
                self._notes.append(f"stopped what it left running idle: {_names(each.name for each in members)}")
            return False
        if background.working and not seen_at_work:
            with self._as_user():
                self._logs[0].add([f"the command has ended; waiting for {_names(background.working.values())}"])
        return True

    def _reap(self, leader: int) -> bool:
        """Returns whether any process is left."""
        try:
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = ended
                self._cpu_s += usage.ru_utime + usage.ru_stime
                if pid == leader and self._code is None:
                    self._code = os.waitstatus_to_exitcode(status)
                elif self._background:
                    self._background.note_exit(pid, os.waitstatus_to_exitcode(status))
        except ChildProcessError:
            return False
        return True

    def _handle(self, received: signal.struct_siginfo | None, supervisor: Supervisor, now_s: float) -> None:
        if received and received.si_signo == signal.SIGUSR1:
            self._follow_control()
        elif received and received.si_signo in SHUTDOWN_SIGNALS:
            self._shutting_down = True
            # init sends its SIGTERM to every process, and so to the job as well.
            from_init = received.si_pid == 1 and received.si_signo == signal.SIGTERM
            if received.si_signo == STOP_SIGNAL:
                cause = "the machine shut down, or its systemd scope was stopped"
            else:
                cause = "the machine shut down" if from_init else "its worker was told to stop"
            supervisor.terminate(Stop(reason=Reason.LOST, message=cause), now_s, signalled=from_init)

    def _await_examination(self) -> None:
        """The daemon's last reading is older than the failure, and may not show its cause."""
        began = time.monotonic()
        while not self._reread_control().examined:
            patience_s = CUDA_CHECK_S if self._control.checking_cuda else EXAMINATION_S
            if (left_s := began + patience_s - time.monotonic()) <= 0:
                return
            signal.sigtimedwait({signal.SIGUSR1}, left_s)

    def _finish(self, result: Result, usage: Usage, ended_at: float) -> None:
        notes = (*self._control.notes, *self._notes)
        attempt = self._job.attempt.but(result=result, usage=usage, ended_at=ended_at, notes=notes)
        attempt = attempt.but(reserved_mib=self._control.reserved_mib or attempt.reserved_mib)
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
                private_folder.remove(self._peaks_folder)
        self._record(ResultFile(ended_at=ended_at, result=result, usage=usage), Stage.ENDED)
        # After the wake-up, so that the next job waits for neither.
        self._files.sync(self._claim)
        if sender_log is not None:
            tell_of_end(self._job, State.HELD if attempt.held else result.state, receipt, self._submitted, sender_log)
            with suppress(OSError):
                os.close(sender_log)

    def _record(self, result_file: ResultFile, stage: Stage) -> None:
        result_file = result_file.but(result=result_file.result.but(changed=self._changed), notes=tuple(self._notes))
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


def _names(programs: Iterable[str]) -> str:
    return printable(", ".join(sorted(set(programs))[:MAX_NAMES]))
