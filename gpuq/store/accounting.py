"""The keys in Redis behind reports and timelines."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Self

from redis.client import Pipeline

from gpuq.models.accounting import Totals, Use
from gpuq.models.timeline import SLOTS, AllocationInterval, Bundle

ACCOUNTS = "gpuq:accounts"  # user -> Use, without the attempts that still run
PUBLISHED = "gpuq:published-totals"  # the Totals that were last given to Prometheus
INTERVAL_KEYS = "gpuq:interval-keys"  # the keys of the shelves that are in use
_FIRST_RELEASES_INTERVALS = "gpuq:stints"  # a hash, which `upgrade` empties

# Intervals are sorted by their end. To find those that overlap a period, one must know how long they can be.
LENGTHS_S = (30, 600, 6 * 3600, math.inf)
MAX_ON_SHELF = 50_000
# A timeline reads at most about this many intervals, and only counts the rest.
MAX_READ = 4000
# One long reply, since redis-py takes longer over each member than all the rest of a timeline does.
_JOINED_RANGE = "return table.concat(redis.call('ZRANGEBYSCORE', KEYS[1], ARGV[1], ARGV[2]), ',')"


class _Shelf(NamedTuple):
    """A sorted set of one card's intervals that are of about one length, scored by their end."""

    gpu: int
    outside: bool
    longest_s: float

    @classmethod
    def of(cls, interval: AllocationInterval) -> Self:
        return cls(interval.gpu, not interval.jobs, LENGTHS_S[bisect_left(LENGTHS_S, interval.end - interval.start)])

    @classmethod
    def named(cls, key: bytes) -> Self:
        gpu, side, longest_s = key.decode().split(":")[2:]
        return cls(int(gpu), side == "outside", float(longest_s))

    @property
    def key(self) -> str:
        return f"gpuq:intervals:{self.gpu}:{'outside' if self.outside else 'jobs'}:{self.longest_s:.0f}"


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
    intervals: dict[AllocationInterval, bool] = field(default_factory=dict)  # False removes one
    totals: list[tuple[Tier, Totals]] = field(default_factory=list)
    published: Totals | None = None

    def write(self, pipeline: Pipeline) -> None:
        for user, use in self.accounts.items():
            pipeline.hset(ACCOUNTS, json.dumps(user), use.encode())
        for interval, kept in self.intervals.items():
            key, text = _Shelf.of(interval).key, json.dumps(interval, separators=(",", ":"))
            if kept:
                pipeline.zadd(key, {text: interval.end})
                pipeline.sadd(INTERVAL_KEYS, key)
            else:
                pipeline.zrem(key, text)
        if self.published:
            pipeline.set(PUBLISHED, self.published.encode())
        for tier, totals in self.totals:
            pipeline.zadd(tier.key, {totals.encode(): totals.at})


class History:
    """The keys behind reports and timelines. Reading them costs about the same however many jobs ran."""

    def __init__(self, connection: Any) -> None:
        self._redis = connection

    def accounts(self) -> dict[str, Use]:
        return {json.loads(user): Use.decode(use) for user, use in self._redis.hgetall(ACCOUNTS).items()}

    def published(self) -> Totals:
        text = self._redis.get(PUBLISHED)
        return Totals.decode(text) if text else Totals(at=0)

    def upgrade(self) -> None:
        if texts := self._redis.hvals(_FIRST_RELEASES_INTERVALS):
            with self._redis.pipeline() as pipeline:
                HistoryChanges(intervals=dict.fromkeys(_decode(texts), True)).write(pipeline)
                pipeline.delete(_FIRST_RELEASES_INTERVALS).execute()

    def _shelves(self) -> list[_Shelf]:
        return list(map(_Shelf.named, self._redis.smembers(INTERVAL_KEYS)))

    def intervals(self, since: float, until: float) -> tuple[list[AllocationInterval], list[Bundle]]:
        """The intervals that overlap the period. Of the fullest shelves, there is only a count for each slot."""
        shelves, slot_s = self._shelves(), (until - since) / SLOTS
        with self._redis.pipeline(transaction=False) as pipeline:
            for shelf in shelves:
                pipeline.zcount(shelf.key, since, until + shelf.longest_s)
            sizes = sorted((size, shelf) for size, shelf in zip(pipeline.execute(), shelves, strict=True) if size)
            read, counted, slots = 0, list[str](), list[Bundle]()
            for total, (_, shelf) in zip(accumulate(size for size, _ in sizes), sizes, strict=True):
                # An interval that may span the whole period cannot be counted in a slot, and few of those fit.
                if total <= MAX_READ or shelf.longest_s > SLOTS * slot_s:
                    pipeline.eval(_JOINED_RANGE, 1, shelf.key, since, until + shelf.longest_s)
                    read += 1
                else:
                    starts = (since + slot * slot_s for slot in range(SLOTS))
                    slots += (Bundle(*shelf[:2], slot, at, at + slot_s, 0) for slot, at in enumerate(starts))
                    counted += [shelf.key] * SLOTS
            for key, slot in zip(counted, slots, strict=True):
                pipeline.zcount(key, f"({slot.start}", slot.end)
            answers = pipeline.execute()
        intervals = [each for each in _decode(filter(None, answers[:read])) if each.start < until]
        counts = zip(slots, answers[read:], strict=True)
        return intervals, [slot._replace(intervals=number) for slot, number in counts if number]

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
        with self._redis.pipeline(transaction=False) as pipeline:
            for shelf in self._shelves():
                pipeline.zremrangebyscore(shelf.key, "-inf", before).zremrangebyrank(shelf.key, 0, -MAX_ON_SHELF - 1)
            pipeline.execute()

    def forget_after(self, moment: float) -> None:
        for key in (*(tier.key for tier in TIERS), *(shelf.key for shelf in self._shelves())):
            self._redis.zremrangebyscore(key, moment, "+inf")


def _decode(texts: Iterable[bytes]) -> list[AllocationInterval]:
    return [AllocationInterval(*fields) for fields in json.loads(b"[%b]" % b",".join(texts))]
