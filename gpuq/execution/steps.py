"""Runs an srun inside a job. The job has its resources already, so this shares them out and starts the tasks."""

import fcntl
import json
import math
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
lazy import select
lazy import threading

from gpuq.caps.environment import CHANGES
from gpuq.errors import NoRoom, Refused
from gpuq.slurm.options import CommandLine
from gpuq.slurm.site import node_name
from gpuq.slurm.steps import MAX_TASKS, Step, plan_step
from gpuq.slurm.values import exported, fill_pattern

POLL_S = 0.02
KILL_AFTER_S = 10
NOT_RUN = 2  # Slurm's exit code for a command that is not there
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SI_KERNEL = 0x80
# The bytes of the lock file: one that steps take in turn, then one for each task of the job, then for each GPU.
_TURN, _FIRST_SLOT, _FIRST_GPU = 0, 1, 1 + MAX_TASKS


class _Task(NamedTuple):
    environment: dict[str, str]
    streams: list[int]  # stdin, stdout and stderr


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"srun: {text}", file=sys.stderr, flush=True)


def run_step(line: CommandLine) -> int:
    """Returns the highest of the tasks' exit codes. A lone task replaces this process."""
    job = dict(os.environ)
    folder, job_gpus = job.get("GPUQ_JOB_PEAKS", ""), _listed(job, "GPUQ_JOB_GPUS")
    step = plan_step(line.options, job, len(job_gpus))
    if "chdir" in line:
        os.chdir(line.value("chdir"))
    if folder and os.path.dirname(scratch := job.get("SLURM_TMPDIR", "")) == folder:
        with suppress(OSError):  # only a worker makes it beforehand
            os.mkdir(scratch, 0o700)
    number = _next_number(folder)
    gpus = job_gpus if step.gpus is None else job_gpus[: step.gpus]
    if (step.gpus or step.slots) and not step.overlaps:
        taken = _take(step, len(job_gpus), folder, line)
        gpus = [job_gpus[place - _FIRST_GPU] for place in taken] if step.gpus else gpus
    job |= exported(line.value("export"))
    tasks = []
    for task in range(step.tasks):
        changes = step.variables(number, task, gpus, job)
        if "cpus-per-task" in line:
            changes["SLURM_CPUS_PER_TASK"] = line.value("cpus-per-task")
        if (own := step.gpus_of(task, gpus)) != job_gpus:
            changes |= _confined_to(own, job)
        environment = _changed(job, changes)
        tasks.append(_Task(environment, _open_streams(line, environment, task)))
    try:
        if step.tasks == 1 and not step.time_s and "label" not in line:
            _become(line.operands, tasks[0], folder)
        return _Tasks(step, folder).run(line.operands, tasks, "label" in line)
    except OSError as error:
        _say(f"error: {line.operands[0]!r} cannot be run ({error.strerror}): check its name and your PATH.")
        return NOT_RUN


def _listed(environment: Mapping[str, str], name: str) -> list[str]:
    return list(filter(None, environment.get(name, "").split(",")))


def _next_number(folder: str) -> int:
    with suppress(OSError), open(os.path.join(folder or os.devnull, "steps"), "ab", buffering=0) as file:
        file.write(b".")
        return file.tell() - 1
    return 0


def _take(step: Step, job_gpus: int, folder: str, line: CommandLine) -> list[int]:
    """Waits until enough GPUs, or tasks, are free of other steps, and returns their bytes of the lock file.

    A POSIX lock outlives exec and is not inherited, so it lasts exactly as long as the step's process.
    """
    if not os.path.isdir(folder):
        raise Refused("The job's private folder in /tmp is gone, so steps cannot take turns: submit the job again.")
    opened = os.open(os.path.join(folder, "step.locks"), os.O_RDWR | os.O_CREAT, 0o600)
    file = fcntl.fcntl(opened, fcntl.F_DUPFD, 100)  # above those that shell scripts redirect
    os.close(opened)
    wanted = step.gpus or step.slots
    places = (
        range(_FIRST_GPU, _FIRST_GPU + job_gpus)
        if step.gpus
        else range(_FIRST_SLOT, 1 + min(step.job_tasks, MAX_TASKS))
    )
    taken: list[int] = []
    began, told = time.monotonic(), "quiet" in line
    patience_s = float(line.value("immediate")) if line.value("immediate").isdecimal() else 1
    # Only the step whose turn it is gathers, so two never hold a part each, and a large one is not starved.
    while not (_lock(file, _TURN) and _gather(file, places, taken, wanted)):
        waited_s = time.monotonic() - began
        if "immediate" in line and waited_s >= patience_s:
            raise NoRoom("Other steps have what this one needs: leave out --immediate to wait, or add --overlap.")
        if not told and waited_s > 1:
            told = True
            _say(f"This step waits for {'GPUs' if step.gpus else 'tasks'} that others have: --overlap shares them.")
        time.sleep(min(1, max(POLL_S, waited_s / 100)))
    fcntl.lockf(file, fcntl.LOCK_UN, 1, _TURN)
    return sorted(taken)


def _gather(file: int, places: range, taken: list[int], wanted: int) -> bool:
    for place in places:
        if len(taken) < wanted and place not in taken and _lock(file, place):
            taken.append(place)
    return len(taken) == wanted


def _lock(file: int, place: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
    except BlockingIOError, PermissionError:
        return False
    return True


def _confined_to(gpus: Sequence[str], job: Mapping[str, str]) -> dict[str, str]:
    """The hook then moves a task that asks for GPU 0 onto the task's own card."""
    uuids = dict(zip(_listed(job, "GPUQ_JOB_GPUS"), _listed(job, "GPUQ_JOB_UUIDS"), strict=False))
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "GPUQ_JOB_GPUS": ",".join(gpus),
        "GPUQ_JOB_UUIDS": ",".join(uuids[gpu] for gpu in gpus if gpu in uuids),
    }


def _changed(job: Mapping[str, str], changes: Mapping[str, str]) -> dict[str, str]:
    """Adds the changes to the job's list of them, so that a job submitted from a task inherits none."""
    environment = {**job, **changes}
    with suppress(KeyError, ValueError, TypeError):
        listed = json.loads(job[CHANGES])
        for name, value in changes.items():
            listed[name] = [listed[name][0] if name in listed else job.get(name), value]
        environment[CHANGES] = json.dumps(listed)
    return environment


def _open_streams(line: CommandLine, environment: Mapping[str, str], task: int) -> list[int]:
    def slurm(name: str, default: str = "") -> str:
        return environment.get(f"SLURM_{name}", default)

    job = slurm("JOB_ID")
    values = {"j": job, "J": job, "A": slurm("ARRAY_JOB_ID", job), "a": slurm("ARRAY_TASK_ID"), "x": slurm("JOB_NAME")}
    values |= {"u": slurm("JOB_USER"), "N": node_name(), "n": "0", "s": slurm("STEP_ID"), "t": str(task)}

    def opened(option: str, flags: int, default: int) -> int:
        name = line.value(option)
        if name.lower() in ("", "all"):
            return default
        return os.open(os.devnull if name.lower() == "none" else fill_pattern(name, values), flags, 0o666)

    # Appended, since the job's own log and its earlier attempts may share the file.
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    output = opened("output", writing, 1)
    keyboard = os.open(os.devnull, os.O_RDONLY) if task and "input" not in line else 0
    return [opened("input", os.O_RDONLY, keyboard), output, opened("error", writing, 2 if output == 1 else output)]


def _mark(folder: str, pid: int) -> None:
    """Tells the worker whom `#SBATCH --signal` is for."""
    with suppress(OSError):
        os.close(os.open(os.path.join(folder or os.devnull, f"step-{pid}"), os.O_CREAT | os.O_WRONLY, 0o600))


def _become(argv: Sequence[str], task: _Task, folder: str) -> None:
    for target, source in enumerate(task.streams):
        if source != target:
            os.dup2(source, target)
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    _mark(folder, os.getpid())
    os.execvpe(argv[0], list(argv), task.environment)


class _Tasks:
    """Stays as the parent of several tasks, to pass signals on and collect the exit codes."""

    def __init__(self, step: Step, folder: str) -> None:
        self._step, self._folder = step, folder
        self._running: dict[int, int] = {}  # tasks by pid
        self._code = 0
        self._stop_at = time.monotonic() + (step.time_s or math.inf)
        self._stopping = False
        self._labellers: list[threading.Thread] = []

    def run(self, argv: Sequence[str], tasks: Sequence[_Task], label: bool) -> int:
        awaited = _PASSED_ON | {signal.SIGCHLD}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        try:
            for number, task in enumerate(tasks):
                self._start(argv, task, number, label, mask)
            while self._reap():
                received = signal.sigtimedwait(awaited, max(0, min(self._stop_at - time.monotonic(), 3600)))
                if received and received.si_signo in _PASSED_ON and not _reached_the_tasks(received):
                    self._signal(received.si_signo)
                if time.monotonic() >= self._stop_at:
                    self._stop()
        finally:
            self._signal(signal.SIGKILL)  # if one could not be started
            self._running.clear()
        for labeller in self._labellers:
            labeller.join()
        return self._code or int(self._stopping)

    def _start(self, argv: Sequence[str], task: _Task, number: int, label: bool, mask: set[int]) -> None:
        streams = list(task.streams)
        for place in (1, 2) if label else ():
            source, streams[place] = os.pipe()
            prefix = f"{number:{len(str(self._step.tasks - 1))}}: ".encode()
            self._labellers.append(threading.Thread(target=self._label, args=(source, task.streams[place], prefix)))
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams) if source != target]
        pid = os.posix_spawnp(
            argv[0], list(argv), task.environment, file_actions=actions, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
        )
        self._running[pid] = number
        _mark(self._folder, pid)
        if label:
            for place in (1, 2):
                os.close(streams[place])
                self._labellers[-place].start()

    def _label(self, source: int, target: int, prefix: bytes) -> None:
        """Ends once the tasks have, even if something that they left running still holds the pipe."""
        poller, rest = select.poll(), b""
        poller.register(source)
        with suppress(OSError):
            while True:
                ended = not self._running
                if poller.poll(0 if ended else 100):
                    if not (chunk := os.read(source, 65536)):
                        break
                    *lines, rest = (rest + chunk).split(b"\n")
                    if len(rest) > 65536:
                        lines, rest = [*lines, rest], b""
                    for text in lines:
                        os.write(target, prefix + text + b"\n")
                elif ended:
                    break
            if rest:
                os.write(target, prefix + rest + b"\n")
        os.close(source)

    def _reap(self) -> bool:
        """Returns whether any task is left."""
        while self._running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (task := self._running.pop(ended[0], None)) is None:
                continue
            if code := os.waitstatus_to_exitcode(ended[1]):
                how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
                _say(f"error: {node_name()}: task {task}: {how}")
            # The first failure says more than the signal that stops the rest.
            if not (self._stopping and self._code):
                self._code = max(self._code, code if code >= 0 else 128 - code)
            if not self._stopping:
                grace_s = 0 if code and self._step.stops_on_failure else self._step.grace_s
                self._stop_at = min(self._stop_at, math.inf if grace_s is None else time.monotonic() + grace_s)
        return bool(self._running)

    def _stop(self) -> None:
        if not self._stopping:
            _say("The step is stopped, by its --time, --wait or --kill-on-bad-exit.")
        self._signal(signal.SIGKILL if self._stopping else signal.SIGTERM)
        self._stopping, self._stop_at = True, time.monotonic() + KILL_AFTER_S

    def _signal(self, number: int) -> None:
        for pid in self._running:
            with suppress(OSError):
                os.kill(pid, number)


def _reached_the_tasks(received: signal.struct_siginfo) -> bool:
    """The terminal, gpuq and init signal every process themselves, and a second could break into a checkpoint."""
    if received.si_code == _SI_KERNEL or received.si_uid != os.getuid():
        return True
    with suppress(OSError), open(f"/proc/{received.si_pid}/cmdline", "rb") as file:
        return bool({b"gpuq.worker", b"gpuq.daemon"} & set(file.read().split(b"\0")))
    return False
