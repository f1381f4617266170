"""What this host knows of the others, from their bulletins."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from gpuq.policy.snapshot import Card
from gpuq.records.hosts import Bulletin
from gpuq.units import format_duration

UNREACHABLE_AFTER_S = 6


class Roster:
    def __init__(self) -> None:
        self.bulletins: dict[str, Bulletin] = {}
        self.standings: Counter[str] = Counter()
        # An unreachable host's jobs are taken to run on.
        self.cards: Counter[str] = Counter()
        self._ahead_s = 0.0  # of the monotonic clock, Redis's is

    @property
    def now(self) -> float:
        return time.monotonic() + self._ahead_s

    def set_clock(self, redis_now: float) -> None:
        self._ahead_s = redis_now - time.monotonic()

    def update(self, texts: Mapping[str, bytes]) -> None:
        self.bulletins = {}
        for host, text in sorted(texts.items()):
            with suppress(ValueError):  # of a gpuq that this one cannot read
                self.bulletins[host] = Bulletin.decode(text)
        self.standings, self.cards = Counter(), Counter()
        for host, bulletin in self.bulletins.items():
            self.cards.update(bulletin.cards)
            if not self.silence(host):
                self.standings.update(bulletin.standings)

    def silence(self, host: str) -> str | None:
        """None while it can be reached."""
        if host not in self.bulletins:
            return "unreachable"
        silent_s = self.now - self.bulletins[host].at
        return f"unreachable for {format_duration(silent_s)}" if silent_s > UNREACHABLE_AFTER_S else None

    def cards_of(self, host: str) -> list[Card]:
        return [
            Card(index=gpu.index, uuid=gpu.uuid, name=gpu.name, capacity_mib=gpu.capacity_mib)
            for gpu in self.bulletins[host].status.gpus
        ]
