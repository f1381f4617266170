"""Sends a job the signal on which it saves its work. Such a signal kills a process that does not expect it."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from signal import NSIG, SIGSYS, SIGVTALRM

from gpuq.execution.processes import JobProcesses
from gpuq.host.processes import Process
from gpuq.models.signals import EarlySignal

_RARELY_CAUGHT = {SIGSYS, SIGVTALRM}


def send(signal: EarlySignal, processes: JobProcesses, peaks_folder: str) -> bool:
    """Returns whether any process was there to get it."""
    if signal.to_shell is None:
        handlers = _outermost_handlers(processes.recipients(signal.number), signal.number)
        processes.send(signal.number, handlers)
        return bool(handlers)
    members = processes.find()
    if signal.to_shell:
        recipients = [process for process in members if process.id == processes.leader]
    else:  # srun leaves these marks
        recipients = [process for process in members if os.path.lexists(f"{peaks_folder}/step-{process.id.pid}")]
    for process in recipients:
        process.id.signal(signal.number)
    return bool(recipients)


def _outermost_handlers(members: Sequence[Process], number: int) -> list[Process]:
    """This passes over a wrapper with no handler, and the data loaders that have inherited their parent's."""
    parents = {process.id.pid: process.parent for process in members}
    caught = {pid: _caught(pid) for pid in parents}
    handlers = {pid for pid in parents if number in caught[pid]}
    # bash with a trap on EXIT catches every deadly signal, only to die of it.
    handlers = {pid for pid in handlers if not caught[pid] >= _RARELY_CAUGHT} or handlers

    def is_outermost(pid: int) -> bool:
        for _ in parents:  # bounded, since a reused pid can make a loop
            if (pid := parents.get(pid, 0)) in handlers or not pid:
                break
        return pid not in handlers

    return [process for process in members if process.id.pid in handlers and is_outermost(process.id.pid)]


def _caught(pid: int) -> set[int]:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        if mask := re.search(rb"^SigCgt:\s*([0-9a-f]+)", status.read(), re.MULTILINE):
            return {number for number in range(1, NSIG) if int(mask[1], 16) >> (number - 1) & 1}
    return set()
