"""What `status` says above the jobs: trouble with the machine, and what the caller could do about the wait."""

from collections.abc import Iterator

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.policy.snapshot import Snapshot
from gpuq.units import format_size


def notices(daemon: Daemon, caller: Caller, snapshot: Snapshot) -> Iterator[str]:
    if snapshot.paused:
        yield f"No job starts now: {snapshot.paused}."
    if problem := daemon.monitor.survey.reading.problem:
        yield f"No GPU can be used: {problem}."
    yield from filter(None, (daemon.configuration.problem, daemon.repair_notice))
    if snapshot.backlog:
        yield from _own_outsiders(caller, snapshot)


def _own_outsiders(caller: Caller, snapshot: Snapshot) -> Iterator[str]:
    held: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for card in snapshot.cards:
        harmless_mib = card.capacity_mib * snapshot.rules.idle_outsider_percent / 100
        for outsider in card.outsiders:
            if outsider.user == caller.account.name and outsider.pid and (outsider.util or outsider.mib > harmless_mib):
                held.setdefault((outsider.what, outsider.pid), []).append((card.index, outsider.mib))
    for (what, pid), parts in held.items():
        where = ", ".join(f"{format_size(mib)} of GPU {index}" for index, mib in parts)
        yield f"Your {what} (pid {pid}) holds {where} outside the queue while jobs wait."
