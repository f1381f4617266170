"""The daemon's one interface to other hosts. `gpuq.cluster` implements it for a lab that has several."""

import os
from asyncio import TaskGroup
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.journal import Journal
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.state import DaemonState
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.base import Record
from gpuq.models.bookings import BookingView
from gpuq.models.job import ANY_HOST, Job
from gpuq.models.request import Account, Resources
from gpuq.models.views import JobLine, Shown
from gpuq.scheduler.estimator import Estimator, RunStats
from gpuq.scheduler.snapshot import Snapshot, Start

HERE = "here"

type Parts = AsyncGenerator[Record]
type Answerer = Callable[[Caller, Record], Parts]


@dataclass(frozen=True)
class LocalQueue:
    """The parts that the scheduler and a `Cluster` are built from. None of them calls either."""

    home: Home
    configuration: Configuration
    journal: Journal
    state: DaemonState
    job_table: JobTable
    attempts: Attempts
    monitor: Monitor
    estimator: Estimator
    past_runs: Sequence[RunStats]


class JobViewer(Protocol):
    def lines(self, jobs: Sequence[Job]) -> list[JobLine]: ...
    def shown(self, subject: Job, detail: bool) -> Shown: ...


@dataclass(frozen=True)
class ThisHost:
    """What a running `Cluster` may ask of the parts that call it: the handlers, the views and the scheduler."""

    answer: Answerer
    viewer: Callable[[Caller], JobViewer]
    step: Callable[[], None]
    snapshot: Callable[[], Snapshot]

    async def ask[Reply: Record](self, caller: Caller, request: Record, kind: type[Reply]) -> Reply:
        (reply,) = [part async for part in self.answer(caller, request)]
        assert isinstance(reply, kind)
        return reply


class Cluster:
    """This base class is a cluster of one host."""

    name: str | None = None  # this host's, if there are several

    async def start(self, here: ThisHost, tasks: TaskGroup) -> Answerer:
        """Connects to the other hosts. Returns the function that answers a request, wherever its job is."""
        return here.answer

    def use_elsewhere(self) -> Mapping[str, float]:
        """Each user's GPU-seconds on other hosts, for fair share."""
        return {}

    def cards_elsewhere(self) -> Mapping[str, int]:
        """How many cards each user has on other hosts, for quotas."""
        return {}

    def bookings_elsewhere(self) -> Sequence[BookingView]:
        """Those of the other hosts that have not ended, as last heard."""
        return ()

    def may_start(self, job: Job, gpus: Sequence[int]) -> bool:
        """False while the cards must first be counted against its owner's quota. Another step follows that."""
        return True

    def after_step(self, shared_starts: Sequence[Start]) -> None:
        """The scheduler has run. It would start these jobs of the shared queue if this host took them."""

    def share(self, run_stats: RunStats) -> None:
        """Lets other hosts learn from an attempt that has ended."""

    def forget(self, job: Job) -> None:
        """The job has been removed from the history."""

    def route(self, job: Job) -> Job:
        """The job with its --host resolved, and with a route if it must go through the shared queue."""
        if (host := job.resources.host) not in (None, HERE, ANY_HOST, os.uname().nodename.lower()):
            raise Refused(f"There is no host {host}, as this queue serves one machine: leave out --host.", "host")
        return job.but(resources=job.resources.but(host=None), route=None)

    def refusal(self, account: Account, resources: Resources, here: str | None) -> str | None:
        """Why no host that the request allows could ever run it. `here` is why this host could not."""
        return here

    def why_untaken(self, job: Job, here: str | None) -> str:
        """Why no host has taken a job from the shared queue. `here` is the scheduler's reason on this host."""
        return "waits for another host"

    async def draw_ids(self, number: int) -> int | None:
        """The first of `number` new ids, or None if this host counts its own."""
        return None

    async def find_elsewhere(self, ids: Sequence[int]) -> dict[int, str]:
        """The places of those jobs that exist, but of which this host has no record."""
        return {}

    def add_stubs(self, places: Mapping[int, str], dependent: Job) -> dict[int, Job]:
        """Lets a new job wait for the jobs that `find_elsewhere` found. Returns their records."""
        return {}

    async def retire(self, host: str) -> None:
        """Gives up a host that will not return."""
        raise Refused("This queue serves one machine, so there is no host to retire: see `gpuq drain --help`.")
