"""Keeps each user within their quota of GPUs on all hosts together.

The shared Redis counts each user's cards on each host. A host raises its count, in one atomic step that checks the
quota, before it starts a job on a further card. Its next heartbeat lowers the count to the cards that are in use.
Preemptible jobs do not count.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from gpuq.cluster.membership import Link
from gpuq.daemon.cluster import LocalQueue
from gpuq.host.accounts import group_names
from gpuq.models.job import Job
from gpuq.models.request import Account
from gpuq.scheduler.admission import gpu_quota


class Quotas:
    def __init__(self, link: Link, local: LocalQueue) -> None:
        self._link, self._configuration, self._attempts = link, local.configuration, local.attempts
        self._claimed: dict[str, int] = {}  # by user: this host's count in Redis
        self._refused: dict[str, int] = {}  # by user: their cards elsewhere, when a claim was last refused
        self._wanted: dict[Account, set[int]] = {}  # the cards of the starts that wait for a claim
        self.settled = asyncio.Event()  # set while no start waits for a claim
        self.settled.set()

    def elsewhere(self) -> Mapping[str, int]:
        """Each user's cards on other hosts. A refusal has newer figures than the heartbeats."""
        return {**self._link.roster.cards, **self._refused}

    def may_start(self, job: Job, gpus: Collection[int]) -> bool:
        """If not, the next round claims the cards. A host that is cut off goes by what it last heard."""
        if self._link.problem or job.resources.preemptible or not self._count_to_claim(job.account, gpus):
            return True
        self._wanted.setdefault(job.account, set()).update(gpus)
        self.settled.clear()
        self._link.sync_due.set()
        return False

    async def claim(self, account: Account, gpus: Collection[int]) -> bool:
        """Whether the user may have these cards, besides those that they have."""
        if not (cards := self._count_to_claim(account, gpus)):
            return True
        quota = self._quota(account)
        elsewhere = await self._link.store.claim_cards(account.name, cards, int(quota))
        if granted := cards + elsewhere <= quota:
            self._claimed[account.name] = cards
        else:
            self._refused[account.name] = elsewhere
        return granted

    async def claim_wanted(self, start_jobs: Callable[[], None]) -> None:
        wanted, self._wanted = self._wanted, {}
        for account, gpus in wanted.items():
            await self.claim(account, gpus)
        if wanted:
            start_jobs()
        if not self._wanted:
            self.settled.set()

    def release_unused(self) -> dict[str, int]:
        """Returns the counts that have changed, which the caller must write to Redis before the next claim."""
        before, self._claimed, self._refused = self._claimed, self.in_use(), {}
        counts = dict.fromkeys(before, 0) | self._claimed
        return {user: cards for user, cards in counts.items() if cards != before.get(user)}

    def reset(self) -> None:
        """The link has failed, so Redis's counts are unknown. Joining again rewrites them."""
        self._claimed, self._wanted = {}, {}
        self.settled.set()

    def in_use(self) -> dict[str, int]:
        return {user: len(cards) for user, cards in self._cards().items() if cards}

    def _cards(self) -> defaultdict[str, set[int]]:
        cards = defaultdict[str, set[int]](set)
        for run in self._attempts.all:
            if not run.job.resources.preemptible:
                cards[run.job.account.name].update(run.job.attempt.gpus)
        return cards

    def _quota(self, account: Account) -> float:
        return gpu_quota(account.name, group_names(account), self._configuration.settings.scheduling)

    def _count_to_claim(self, account: Account, gpus: Collection[int]) -> int:
        """What this host's count must be raised to, or 0 if it need not be."""
        if self._quota(account) == math.inf or (held := self._cards()[account.name]).issuperset(gpus):
            return 0
        cards = len(held.union(gpus))
        return cards if cards > self._claimed.get(account.name, 0) else 0
