"""Puts this host's roaming jobs in the shared queue.

A stub is stored in the job's place first, and the job is then posted until Redis has it. A crash between the two is
made good by posting again.
"""

import asyncio
import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.admit import acknowledge
from gpuq.models.cluster import ForwardedJob
from gpuq.models.job import ANY_HOST, UNPOSTED, Job
from gpuq.models.states import State
from gpuq.store.shared import SharedStore

POSTS_A_ROUND = 16
# Every host weighs every job in the shared queue, so the tail of a long queue waits where it was submitted.
MOST_ALIKE, MOST_A_USER = 64, 500


class Outbox:
    def __init__(self, daemon: Daemon, store: SharedStore, moving: asyncio.Lock, wake: Callable[[], None]) -> None:
        self._daemon, self._job_table, self._store, self._moving, self._wake = (
            daemon,
            daemon.job_table,
            store,
            moving,
            wake,
        )
        self._holds: list[Callable[[Job], bool]] = []
        self._tail: set[int] = set()

    @contextmanager
    def holding_back(self, is_held: Callable[[Job], bool]) -> Iterator[None]:
        """Keeps jobs here while they are changed."""
        self._holds.append(is_held)
        try:
            yield
        finally:
            self._holds.remove(is_held)
            self._wake()

    def reconsider_tail(self) -> None:
        self._tail.clear()

    async def post(self) -> None:
        async with self._moving:
            for number, job in enumerate(self._due(), 1):
                assert job.route
                self._job_table.put(job.but(route=job.route.but(number=job.route.number + 1, away=UNPOSTED)))
                if number == POSTS_A_ROUND:
                    self._wake()
                    break
            if stubs := [job for job in self._job_table.stubs.values() if job.away == UNPOSTED]:
                await acknowledge(self._daemon)
                for stub in stubs:
                    await self._send(stub)

    def _due(self) -> Iterator[Job]:
        if not (ready := [job for job_id, job in self._job_table.leaving.items() if job_id not in self._tail]):
            return
        queued = [job for job in self._job_table.stubs.values() if job.away in (UNPOSTED, ANY_HOST)]
        alike, by_user = Counter(map(_likeness, queued)), Counter(job.account.name for job in queued)
        for job in ready:
            if any(is_held(job) for is_held in self._holds) or not self._within_sweeps_bound(job):
                continue
            likeness, user = _likeness(job), job.account.name
            if alike[likeness] >= MOST_ALIKE or by_user[user] >= MOST_A_USER:
                self._tail.add(job.id)
                continue
            alike[likeness] += 1
            by_user[user] += 1
            yield job

    def _within_sweeps_bound(self, job: Job) -> bool:
        sweep = self._job_table.sweeps.get(job.sweep or 0)
        if not sweep or not sweep.max_running:
            return True
        out = [
            member for member in self._job_table.members_of(sweep.id) if member.away or member.state is State.RUNNING
        ]
        return len(out) < sweep.max_running

    async def _send(self, stub: Job) -> None:
        environment = await self._daemon.journal.read(lambda store: store.environment(stub.environment))
        forwarded = ForwardedJob(job=stub.at(None), search_path=(environment or {}).get("PATH", os.defpath))
        # If a repair of the store has lost it, the worker must say so, and not run the job with an empty one.
        await self._store.post(
            forwarded, b"" if environment is None else json.dumps(environment, sort_keys=True).encode()
        )
        self._job_table.put(stub.at(ANY_HOST))


def _likeness(job: Job) -> Hashable:
    """A job that no host can take holds up only those that none could take either."""
    return job.account.name, job.resources, job.command.folder, job.command.argv[0], job.priority, job.front
