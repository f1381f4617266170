"""This host's membership of the cluster, and what it knows of the other members."""

import asyncio
import logging
import os
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from redis import RedisError
from redis import TimeoutError as RedisTimeout

from gpuq.cluster.messages import Heartbeat, if_readable
from gpuq.cluster.store import SharedState, SharedStore, connect_shared
from gpuq.daemon.cluster import HERE
from gpuq.errors import GpuqError, Refused, Unavailable
from gpuq.home import Home
from gpuq.host.accounts import group_names
from gpuq.models.job import ANY_HOST, Job
from gpuq.models.request import Account, Resources
from gpuq.models.settings import Hosts, Scheduling
from gpuq.scheduler.admission import refusal
from gpuq.scheduler.snapshot import Card
from gpuq.units import format_duration

UNREACHABLE_AFTER_S = 6
NAMED_HOSTS = 4
SILENT = "the shared Redis does not answer"
LOST_WRITES = "it has lost its latest writes"

log = logging.getLogger(__name__)


class Link:
    """This host's connection to the shared Redis, and whether it works."""

    def __init__(self, home: Home, settings: Hosts) -> None:
        self._home, self.name = home, _own_name(home, settings)
        self.store = SharedStore(connect_shared(settings), self.name)
        self.problem: str | None = "the shared Redis has not answered yet"
        self.roster = Roster()
        self.sync_due = asyncio.Event()  # set it to start the next round of synchronising now
        self._token = _own_token(home.private / "host-token")
        self._joined_file = home.private / "joined"

    @property
    def has_ever_joined(self) -> bool:
        return self._joined_file.exists()

    async def join(self, last_id: int) -> None:
        await self.store.join(self._token, last_id, not self.has_ever_joined)
        self._joined_file.touch()

    async def poll(self, last_id: int) -> SharedState:
        shared = await self.store.poll()
        # A closed connection is reopened without an error, so this may be the only sign of a restart.
        if shared.token != self._token or shared.last_id < last_id:
            raise Unavailable(LOST_WRITES)
        self.roster.retired, self.roster.ahead_s = shared.retired, shared.now - time.monotonic()
        return shared

    def note_failure(self, error: Exception) -> None:
        expected = isinstance(error, RedisError | OSError | GpuqError)
        cause = str(error).removesuffix(".") if expected else f"see {self._home.daemon_log}"
        problem = SILENT if isinstance(error, TimeoutError | RedisTimeout) else unusable(cause)
        if problem != self.problem:
            log.warning("Cut off: %s.", problem, exc_info=not expected)
        self.problem = problem

    @contextmanager
    def needed_for(self, job_id: int) -> Iterator[None]:
        """Turns a failure of the shared Redis into an error about this job."""
        if not self.problem:
            with suppress(RedisError, OSError):
                yield
                return
        raise Unavailable(f"Job {job_id} is not on this host, and {self.problem or SILENT}: try again later.")


def unusable(cause: str) -> str:
    return f"the shared Redis cannot be used ({cause})"


def _own_token(path: Path) -> str:
    """Tells this machine from another of its name, so a power cut must not lose it."""
    with path.open("a+") as file:
        file.seek(0)
        if not (token := file.read()):
            file.write(token := secrets.token_hex(16))
            file.flush()
            os.fsync(file.fileno())
    return token


def _own_name(home: Home, settings: Hosts) -> str:
    name = (settings.name or os.uname().nodename.partition(".")[0]).lower()
    if not home.is_lab:
        raise Refused("hosts.redis is for a lab daemon, which root runs: start it with --lab, or remove the key.")
    if name in (ANY_HOST, HERE) or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
        raise Refused(f"{name!r} cannot name a host: set hosts.name to a word such as gpu2.")
    return name


class Roster:
    """The other hosts, as their latest heartbeats describe them."""

    def __init__(self) -> None:
        self.heartbeats: dict[str, Heartbeat] = {}
        self.unreadable: list[str] = []  # hosts with another version of gpuq
        self.retired: set[str] = set()
        self.standings: Counter[str] = Counter()  # by user: fair-share use on the hosts that can be reached
        self.cards: Counter[str] = Counter()  # by user: cards in use, also on hosts that cannot be reached
        self.ahead_s = 0.0  # how far Redis's clock is ahead of the monotonic one

    @property
    def now(self) -> float:
        return time.monotonic() + self.ahead_s

    def update(self, texts: Mapping[str, bytes]) -> None:
        self.heartbeats = {host: read for host in sorted(texts) if (read := if_readable(Heartbeat, texts[host]))}
        self.unreadable = sorted(texts.keys() - self.heartbeats.keys())
        self.standings, self.cards = Counter(), Counter()
        for host, heartbeat in self.heartbeats.items():
            self.cards.update(heartbeat.cards)
            if not self.silence(host):
                self.standings.update(heartbeat.standings)

    def silence(self, host: str) -> str | None:
        """How long the host has been unreachable, in words. None while it can be reached."""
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
        reasons = {
            host: self.silence(host) or heartbeat.reasons.get(job.id) for host, heartbeat in self.heartbeats.items()
        }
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
