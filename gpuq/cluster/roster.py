"""What this host knows of the others, from their heartbeats."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from gpuq.host.accounts import group_names
from gpuq.models.cluster import Heartbeat, if_readable
from gpuq.models.job import ANY_HOST, Job
from gpuq.models.request import Account, Resources
from gpuq.models.settings import Scheduling
from gpuq.scheduler.admission import refusal
from gpuq.scheduler.snapshot import Card
from gpuq.units import format_duration

UNREACHABLE_AFTER_S = 6
NAMED_HOSTS = 4


class Roster:
    def __init__(self) -> None:
        self.heartbeats: dict[str, Heartbeat] = {}
        self.unreadable: list[str] = []  # hosts with another version of gpuq
        self.retired: set[str] = set()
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
        self.heartbeats = {host: read for host in sorted(texts) if (read := if_readable(Heartbeat, texts[host]))}
        self.unreadable = sorted(texts.keys() - self.heartbeats.keys())
        self.standings, self.cards = Counter(), Counter()
        for host, heartbeat in self.heartbeats.items():
            self.cards.update(heartbeat.cards)
            if not self.silence(host):
                self.standings.update(heartbeat.standings)

    def silence(self, host: str) -> str | None:
        """None while it can be reached."""
        if host not in self.heartbeats:
            return "unreachable"
        silent_s = self.now - self.heartbeats[host].at
        return f"unreachable for {format_duration(silent_s)}" if silent_s > UNREACHABLE_AFTER_S else None

    def refusals(self, account: Account, resources: Resources, rules: Scheduling) -> list[str | None]:
        """For each host that the request allows, why it could never run there."""
        return [
            refusal(resources, account.name, group_names(account), _cards(heartbeat), rules, heartbeat.ram_mib)
            for host, heartbeat in self.heartbeats.items()
            if resources.host in (ANY_HOST, host)
        ]

    def why_untaken(self, job: Job, own_reason: Mapping[str, str | None]) -> str:
        if (wanted := job.resources.host) in self.retired:
            return f"{wanted} is retired: `gpuq edit {job.id} --host any` sends it elsewhere"
        reasons = {host: self.silence(host) or said.reasons.get(job.id) for host, said in self.heartbeats.items()}
        by_reason: dict[str, list[str]] = {}
        for host, reason in sorted({**reasons, **own_reason}.items()):
            if reason and wanted in (ANY_HOST, host):
                by_reason.setdefault(reason, []).append(host)
        told = "; ".join(f"{_name_hosts(hosts)}: {reason}" for reason, hosts in by_reason.items())
        return told or f"waits for {'any host' if wanted == ANY_HOST else wanted}"


def _name_hosts(hosts: Sequence[str]) -> str:
    return ", ".join(hosts) if len(hosts) <= NAMED_HOSTS else f"{hosts[0]} and {len(hosts) - 1} others"


def _cards(heartbeat: Heartbeat) -> list[Card]:
    return [
        Card(index=gpu.index, uuid=gpu.uuid, name=gpu.name, capacity_mib=gpu.capacity_mib)
        for gpu in heartbeat.status.gpus
    ]
