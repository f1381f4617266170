"""What `status` says above the jobs: trouble with the machine, and what the caller could do about the wait."""

from collections.abc import Iterator

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.host.cuda_probe import REMEDY
from gpuq.host.reading import Reading
from gpuq.scheduler.snapshot import Snapshot
from gpuq.text import name_gpus
from gpuq.units import format_size


def notices(daemon: Daemon, caller: Caller, snapshot: Snapshot) -> Iterator[str]:
    if snapshot.paused:
        yield f"No job starts now: {snapshot.paused}."
    if problem := daemon.monitor.attribution.reading.problem:
        yield f"No GPU can be used: {problem}."
    yield from _cuda_problems(daemon)
    yield from _renumbered(daemon.monitor.attribution.reading)
    yield from filter(None, (daemon.configuration.problem, daemon.repair_notice))
    if snapshot.backlog:
        yield from _own_outsiders(caller, snapshot)


def _cuda_problems(daemon: Daemon) -> Iterator[str]:
    problems = daemon.monitor.cuda.problems
    if cards := [card for card in daemon.monitor.attribution.cards if card.uuid in problems]:
        where = name_gpus(card.index for card in cards)
        yield f"Jobs wait, as {problems[cards[0].uuid]} on {where}: {REMEDY}."


def _renumbered(reading: Reading) -> Iterator[str]:
    moved = {gpu.index: gpu.driver_index for gpu in reading.gpus if gpu.driver_index is not None}
    if moved := {number: index for number, index in moved.items() if index != number}:
        ours, theirs = name_gpus(moved), name_gpus(moved.values())
        yield f"The driver has renumbered: what gpuq calls {ours}, nvidia-smi calls {theirs}."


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
