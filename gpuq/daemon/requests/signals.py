"""`gpuq cancel --signal`."""

import signal
from collections.abc import Sequence

from gpuq.daemon.run import RunningAttempt
from gpuq.errors import Refused
from gpuq.execution import save_signal
from gpuq.models.signals import EarlySignal

# These go to every process, as from a terminal: a shell catches some of them, and does not pass them on.
_FOR_ALL = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGKILL),
    *(signal.SIGSTOP, signal.SIGTSTP, signal.SIGCONT),
}


def send_signal(runs: Sequence[RunningAttempt], number: int, steps_only: bool = False) -> list[RunningAttempt]:
    """Returns those that had a process to get it."""
    if notebook := next((run.job for run in runs if run.job.command.attached == "process"), None):
        raise Refused(f"Job {notebook.id} is a notebook's reservation, which gpuq never signals: leave it out.")
    return [run for run in runs if _send(run, number, steps_only)]


def _send(run: RunningAttempt, number: int, steps_only: bool) -> bool:
    if steps_only and run.job.command.batch:
        return save_signal.send(EarlySignal(number=number, to_shell=False), run.processes, run.launch.peaks_folder)
    if number not in _FOR_ALL and save_signal.send(EarlySignal(number=number), run.processes, run.launch.peaks_folder):
        return True
    if members := run.processes.find():
        run.processes.signal(number)
    return bool(members)
