"""Tells the other hosts how this one stands, and learns the same of them."""

import time
from collections import Counter
from itertools import islice

from gpuq.cluster.roster import Roster
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.daemon.caller import ANYONE
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests import queries
from gpuq.models.cluster import Heartbeat
from gpuq.protocol import Look
from gpuq.scheduler.explain import explain
from gpuq.scheduler.fairshare import standings
from gpuq.store.shared import SharedStore

EXPLAINED_JOBS = 40


class Heartbeats:
    def __init__(self, daemon: Daemon, store: SharedStore, roster: Roster, queue: SharedQueue) -> None:
        self._daemon, self._store, self._roster, self._queue = daemon, store, roster, queue
        self._cards_told: dict[str, int] | None = None

    def tell_all_again(self) -> None:
        self._cards_told = None

    async def swap(self) -> None:
        own = await self._compose()
        self._roster.update(await self._store.swap_heartbeats(own, self._users_to_recount(own.cards)))
        self._cards_told = own.cards
        self._queue.quota_users.clear()

    async def _compose(self) -> Heartbeat:
        daemon = self._daemon
        status = await queries.status(daemon, ANYONE, Look())
        snapshot, counters = daemon.scheduler.snapshot(alone=True), daemon.job_table.counters
        return Heartbeat(
            at=self._roster.now,
            status=status,
            counts={user: counters.totals(user) for user in {user for user, _ in +counters.states}},
            standings=standings(snapshot),
            cards=Counter(user for user, _ in {(job.user, gpu) for job in snapshot.running for gpu in job.gpus}),
            ram_mib=daemon.monitor.total_ram_mib,
            reasons=self._reasons(),
        )

    def _reasons(self) -> dict[int, str]:
        first, objections = list(islice(self._queue.forwarded_jobs, EXPLAINED_JOBS)), self._queue.objections
        explained = explain(self._daemon.scheduler.snapshot(), time.time(), first, False)
        reasons = {job_id: objections[job_id] for job_id in first if job_id in objections}
        return reasons | {job_id: explanation.reason for job_id, explanation in explained.items()}

    def _users_to_recount(self, cards: dict[str, int]) -> set[str]:
        if (told := self._cards_told) is None:
            changed = {*cards, *self._daemon.state.recent_use.use}
        else:
            changed = {user for user in (*cards, *told) if cards.get(user) != told.get(user)}
        return changed | self._queue.quota_users
