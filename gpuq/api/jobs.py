"""Submitting jobs and sweeps, and handles to them."""

import os
import time
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Unpack

from gpuq.api.arguments import (
    ReserveOptions,
    Word,
    one_or_many,
    parse_environment,
    parse_folder,
    parse_options,
    parse_timeout,
    refusing_invalid,
)
from gpuq.client.connection import Client, ask
from gpuq.client.logs import open_log, read, readable_job
from gpuq.client.naming import resolve_id
from gpuq.client.waiting import follow
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.signals import signal_number
from gpuq.models.spec import Use
from gpuq.models.usage import Sample
from gpuq.models.views import JobView, Samples, Shown, SweepView
from gpuq.protocol import Cancel, Message, ReadSamples, Release, Requeue, Show
from gpuq.submission.command import Draft, current_environment
from gpuq.submission.submit import submit_draft
from gpuq.submission.sweeps import named_values
lazy from gpuq.client.results import Comparison


@dataclass(frozen=True, init=False)
class _Handle[View]:
    id: int

    def __init__(self, id: int | str) -> None:
        object.__setattr__(self, "id", resolve_id(id) if isinstance(id, str) else id)

    def info(self) -> View:
        """What `gpuq show --json` prints."""
        return self._view(self._now())

    @refusing_invalid()
    def wait(self, timeout: float | str | timedelta | None = None) -> View:
        """Returns when it has ended, however it ended. Raises TimeoutError after `timeout` seconds."""
        return self._view(deque(follow(self.id, Home.find(), parse_timeout(timeout)), maxlen=1)[0])

    @refusing_invalid()
    def cancel(self, signal: int | str | None = None) -> None:
        """Returns at once; `wait` tells when its processes are gone. With a signal other than KILL, only sends that."""
        number = None if signal is None else signal_number(str(signal))
        if signal is not None and not number:
            raise Refused(f'signal={signal!r} is not a signal: give a name such as "USR1", or a number.')
        ask(Cancel(ids=(self.id,), signal=number), Message)

    @refusing_invalid()
    def release(self) -> None:
        """Lets it start, after `hold=True`."""
        ask(Release(ids=(self.id,)), Message)

    @refusing_invalid()
    def requeue(self) -> None:
        """Stops it, and puts it back in the queue under the same id."""
        ask(Requeue(ids=(self.id,)), Message)

    @refusing_invalid()
    def _now(self) -> Shown:
        return ask(Show(id=self.id), Shown)

    def _view(self, shown: Shown) -> View:
        raise NotImplementedError


class Job(_Handle[JobView]):
    """A job in the queue. `Job(12)` or `Job("train")` names one that was submitted earlier."""

    def logs(self, lines: int | None = None) -> str:
        """Its output so far, or the last `lines` of it."""
        if lines is not None and not (isinstance(lines, int) and lines >= 0):
            raise Refused(f"lines={lines!r} is not a number of lines: give a whole number from 0 up, or leave it out.")
        view = readable_job(self._now())
        if not view.attempt or not (file := open_log(view)):
            return ""
        with file:
            return b"".join(read(file, lines)).decode(errors="replace")

    @refusing_invalid()
    def usage(self) -> list[Sample]:
        """A named tuple for each GPU and sample, which `pandas.DataFrame` takes as it is."""
        with Client.start() as client:
            return [row for page in client.stream(ReadSamples(id=self.id), Samples) for row in page.rows]

    def results(self, *patterns: str) -> dict[str, float]:
        """The figures that it has reported so far, and the last that each pattern finds in its log."""
        self.info()  # refuses a sweep
        return _compare(self.id, patterns).results[self.id]

    def _view(self, shown: Shown) -> JobView:
        if not shown.job:
            raise Refused(f"{self.id} is a sweep: use gpuq.Sweep({self.id}).")
        return shown.job


class Sweep(_Handle[SweepView]):
    """Many jobs under one id."""

    def jobs(self) -> list[Job]:
        """In the order of nested loops over the parameters."""
        return [Job(self.id + step) for step in range(1, self.info().size + 1)]

    def results(self, *patterns: str) -> list[dict[str, object]]:
        """What `gpuq compare` lists: a dict for each job, which `pandas.DataFrame` takes as it is."""
        return _compare(self.id, patterns).rows(time.time())

    def _view(self, shown: Shown) -> SweepView:
        if not shown.sweep:
            raise Refused(f"{self.id} is a single job: use gpuq.Job({self.id}).")
        return shown.sweep


@refusing_invalid()
def _compare(any_id: int, patterns: Sequence[str]) -> Comparison:
    comparison = Comparison.read([any_id], patterns)
    for text in comparison.notes[:1]:
        warnings.warn(text, stacklevel=4)
    return comparison


Dependencies = Iterable[Job | Sweep | int | str] | Job | Sweep | int | str | None


class Options(ReserveOptions, total=False):
    """The Python types of `gpuq submit`'s options, for editors and type checkers."""

    mem: str | None  # on each GPU, such as "8G"; or "auto"; by default, whole GPUs
    ram: str | None
    host: str | None
    output: str | os.PathLike[str] | None
    preemptible: bool
    priority: int
    retries: int
    grace: str | None
    after: Dependencies
    after_any: Dependencies
    after_failure: Dependencies
    singleton: bool
    begin: str | datetime | timedelta | None
    signal: str | int | None
    continuations: int | None
    hold: bool
    snapshot: bool
    notify: bool | str  # or some of "end,fail,idle"
    env: Mapping[str, Word] | None  # added to this process's environment
    cwd: str | os.PathLike[str] | None  # as if it were submitted from there


def submit(command: Sequence[Word], **options: Unpack[Options]) -> Job:
    """Queues a command or a Slurm script, to run in this process's folder and environment."""
    return Job(_submit(command, {}, None, options))


def sweep(
    command: Sequence[Word],
    parameters: Mapping[str, Iterable[Word] | Word],
    *,
    max_running: int | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Queues a job for each combination of the parameters' values, which replace `{name}` in the command."""
    # A string could be one value, or a list in the command line's spelling.
    if (
        not isinstance(parameters, Mapping)
        or not parameters
        or any(isinstance(each, str) for each in parameters.values())
    ):
        raise Refused('A sweep needs lists of values: write its parameters like {"lr": [0.1, 0.01]}.')
    listed = named_values((str(name), map(str, one_or_many(values))) for name, values in parameters.items())
    return Sweep(_submit(command, listed, max_running, options))


def _submit(
    command: Sequence[Word], parameters: Mapping[str, tuple[str, ...]], max_running: int | None, options: Options
) -> int:
    if "sweep" in options:
        raise Refused('There is no option sweep: call gpuq.sweep(command, {"lr": [0.1, 0.01]}).')
    spec = parse_options(Use.PYTHON, options, also=("env", "cwd"))
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise Refused('The command must be a list of words: write it like ["python", "train.py"].')
    folder = parse_folder(options.get("cwd"))
    pwd = {"PWD": folder} if options.get("cwd") else {}
    with refusing_invalid():
        draft = Draft(
            argv=tuple(map(str, command)),
            spec=spec.but(max_running=max_running),
            environment=current_environment() | pwd | parse_environment(options.get("env")),
            submit_folder=folder,
            parameters=parameters,
        )
        submitted, _ = submit_draft(draft)
    for text in draft.warnings:
        warnings.warn(text, stacklevel=3)
    assert submitted.id
    if draft.wait:
        deque(follow(submitted.id, Home.find()), maxlen=0)
    return submitted.id
