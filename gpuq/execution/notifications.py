"""Starts the process that tells a job's owner. A worker never waits for it, and sends nothing itself."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from gpuq.execution.launch import NotStarted, launch
from gpuq.execution.notifier import command_for
from gpuq.execution.receipt import closing_lines
from gpuq.host.processes import collect_orphans
from gpuq.models.job import Job, Result
from gpuq.models.states import State
from gpuq.text import name_gpus, printable
from gpuq.units import format_duration


def wants_to_hear(job: Job, result: Result) -> bool:
    occasions = job.command.notify
    return result.again in (None, "hold") and (
        "end" in occasions or ("fail" in occasions and result.state is State.FAILED)
    )


def tell_of_idleness(job: Job, idle_s: float, environment: Mapping[str, str], log: int) -> None:
    """The sender is one of the job's processes, and is reaped with them."""
    body = f"It has left {name_gpus(job.attempt.gpus)} idle for {format_duration(idle_s)}."
    _send(job, _sender(job, "is idle", [body, f"If it is stuck: gpuq cancel {job.id}"]), environment, log)


def tell_of_end(job: Job, state: State, receipt: list[str], environment: Mapping[str, str], log: int) -> None:
    """The sender is left an orphan, or the worker would take it for a process of its next job."""
    collect_orphans(False)
    try:
        with suppress(OSError):
            if not (pid := os.fork()):
                try:
                    _send(job, _sender(job, state, receipt), environment, log)
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
    finally:
        collect_orphans(True)


def sender_of_end(job: Job) -> tuple[str, ...]:
    """The command that tells how its last attempt ended."""
    attempt = job.attempt
    assert attempt.result and attempt.ended_at
    return _sender(job, State.HELD if attempt.held else attempt.result.state, closing_lines(job, attempt.ended_at))


def _sender(job: Job, news: str, lines: Sequence[str]) -> tuple[str, ...]:
    title = f"gpuq job {job.id} ({printable(job.name)}) {news} on {os.uname().nodename}"
    return command_for(title, "\n".join(map(printable, lines)))


def _send(job: Job, argv: tuple[str, ...], environment: Mapping[str, str], log: int) -> None:
    command = job.command.but(argv=argv, folder="/", limits={})
    with suppress(NotStarted, OSError):
        launch(job.but(command=command), environment, (log, log), lambda: None)
