"""Hosts that claim, start, end and publish in any order never pass a quota together."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from gpuq.cluster.quotas import Quotas
from gpuq.models.request import Account, Resources
from gpuq.models.settings import Scheduling

ANN = Account(name="ann", uid=0, gid=0, groups=())
CARDS = range(4)


class Host:
    """Its scheduler has heard nothing of the other hosts, so only the claims keep the quota."""

    def __init__(self, counts, quota, chance):
        self.counts, self.chance, self.runs, self.next_gpus = counts, chance, [], ()
        settings = SimpleNamespace(scheduling=Scheduling.model_validate({"user_quotas": {"ann": {"gpus": quota}}}))
        link = SimpleNamespace(store=self, problem=None, sync_due=asyncio.Event())
        local = SimpleNamespace(
            configuration=SimpleNamespace(settings=settings), attempts=SimpleNamespace(all=self.runs)
        )
        self.quotas = Quotas(link, local)

    async def delay(self):
        for _ in range(self.chance.randrange(4)):
            await asyncio.sleep(0)

    async def claim_cards(self, user, cards, quota):
        await self.delay()
        elsewhere = sum(count for host, count in self.counts.items() if host is not self)
        if elsewhere + cards <= quota:
            self.counts[self] = cards
        await self.delay()
        return elsewhere

    def step(self):
        job = SimpleNamespace(account=ANN, resources=Resources(), attempt=SimpleNamespace(gpus=self.next_gpus))
        if self.next_gpus and self.quotas.may_start(job, self.next_gpus):
            self.runs.append(SimpleNamespace(job=job))
            self.next_gpus = ()

    async def synchronise(self):
        while True:
            await self.quotas.claim_wanted(self.step)
            changed = self.quotas.release_unused() if self.chance.random() < 0.3 else {}
            await asyncio.sleep(0)
            await self.delay()
            if changed:
                self.counts[self] = changed["ann"]


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.extended
def test_the_quota_is_reached_and_never_passed(seed):
    chance, counts, totals = random.Random(seed), {}, set()
    quota = chance.randint(1, 5)

    async def run():
        hosts = [Host(counts, quota, chance) for _ in range(chance.randint(2, 4))]
        async with asyncio.TaskGroup() as group:
            for host in hosts:
                group.create_task(host.synchronise())
            for _ in range(2000):
                host = chance.choice(hosts)
                if host.runs and chance.random() < 0.3:
                    host.runs.pop(chance.randrange(len(host.runs)))
                else:
                    host.next_gpus = chance.sample(CARDS, chance.randint(1, min(2, quota)))
                    host.step()
                await asyncio.sleep(0)
                totals.add(sum(each.quotas.in_use().get("ann", 0) for each in hosts))
            group.cancel()

    asyncio.run(run())
    assert max(totals) == quota
