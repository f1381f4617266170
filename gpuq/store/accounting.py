"""The keys in Redis behind reports and timelines."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from redis.client import Pipeline

from gpuq.models.accounting import Totals, Use
from gpuq.models.timeline import AllocationInterval

ACCOUNTS = "gpuq:accounts"  # user -> Use, without the attempts that still run
INTERVALS = "gpuq:stints"  # AllocationInterval.key -> AllocationInterval


class Tier(NamedTuple):
    """Periodic copies of the totals, scored by time. Older copies are further apart, to save memory."""

    key: str
    every_s: int
    keep_s: float


TIERS = (
    Tier("gpuq:totals:minutes", 600, 2 * 86400),
    Tier("gpuq:totals:hours", 3600, 32 * 86400),
    Tier("gpuq:totals:days", 86400, float("inf")),
)


@dataclass
class HistoryChanges:
    accounts: dict[str, Use] = field(default_factory=dict)
    intervals: dict[str, AllocationInterval | None] = field(default_factory=dict)  # None removes one
    totals: list[tuple[Tier, Totals]] = field(default_factory=list)

    def write(self, pipeline: Pipeline) -> None:
        for user, use in self.accounts.items():
            pipeline.hset(ACCOUNTS, json.dumps(user), use.encode())
        for key, interval in self.intervals.items():
            if interval:
                pipeline.hset(INTERVALS, json.dumps(key), json.dumps(interval))
            else:
                pipeline.hdel(INTERVALS, json.dumps(key))
        for tier, totals in self.totals:
            pipeline.zadd(tier.key, {totals.encode(): totals.at})


class History:
    """The keys behind reports and timelines. They are sums, so reading them costs the same however many jobs ran."""

    def __init__(self, connection: Any) -> None:
        self._redis = connection

    def accounts(self) -> dict[str, Use]:
        return {json.loads(user): Use.decode(use) for user, use in self._redis.hgetall(ACCOUNTS).items()}

    def intervals(self) -> list[AllocationInterval]:
        """All intervals, in the order in which they ended."""
        return sorted(
            (AllocationInterval(*json.loads(text)) for text in self._redis.hvals(INTERVALS)),
            key=lambda interval: interval.end,
        )

    def last_copied(self) -> dict[Tier, float]:
        return {tier: at for tier in TIERS for _, at in self._redis.zrange(tier.key, -1, -1, withscores=True)}

    def totals_at(self, moment: float) -> Totals | None:
        """The last copy made by that moment, or the oldest copy if all are later."""
        one = {"start": 0, "num": 1, "withscores": True}
        if earlier := [copy for tier in TIERS for copy in self._redis.zrevrangebyscore(tier.key, moment, 0, **one)]:
            return Totals.decode(max(earlier, key=lambda copy: copy[1])[0])
        later = [copy for tier in TIERS for copy in self._redis.zrangebyscore(tier.key, moment, "+inf", **one)]
        return Totals.decode(min(later, key=lambda copy: copy[1])[0]) if later else None

    def prune(self, before: float, now: float) -> None:
        for tier in TIERS:
            self._redis.zremrangebyscore(tier.key, 0, max(before, now - tier.keep_s))

    def forget_after(self, moment: float) -> None:
        for tier in TIERS:
            self._redis.zremrangebyscore(tier.key, moment, "+inf")
