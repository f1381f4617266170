"""Shares out each card's memory and utilisation among jobs and outsiders.

Memory is assigned to its owner when it is read, so a job that ends takes its share with it, and the next job
need not wait for another reading.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpuq.host.accounts import user_name
from gpuq.host.containers import container_of
from gpuq.host.neighbours import Reservation
from gpuq.host.processes import ProcessTable, owner_of, read_process
from gpuq.host.reading import LOST, GpuProcess, GpuReading, Reading, renumber
from gpuq.host.utilisation import UtilisationSplitter
from gpuq.models.usage import Share
from gpuq.scheduler.snapshot import Card, Outsider
from gpuq.text import printable

# The driver's own overhead for each process, and on old drivers its reserve, belong to no listed process.
OVERHEAD_MIB = 128
SMOOTHING = 0.4


@dataclass(frozen=True, kw_only=True)
class JobOnGpus:
    job: int
    pids: Collection[int]
    gpus: tuple[int, ...]
    reserved_mib: int | None


@dataclass(frozen=True)
class Attribution:
    reading: Reading = field(default_factory=Reading)
    cards: Sequence[Card] = ()
    shares: Mapping[int, Mapping[int, Share]] = field(default_factory=dict)  # by job, then by card


def fallback_size(configured_mib: int | None, host_ram_mib: int) -> tuple[int, bool]:
    """The size of a card whose driver gives none, as when it uses host RAM, and whether jobs may share it."""
    return configured_mib or host_ram_mib, configured_mib is not None


class Attributor:
    def __init__(self, numbers: dict[str, int] | None = None) -> None:
        """`numbers` are those that GPUs already have, by UUID, and are kept up to date."""
        self._numbers = {} if numbers is None else numbers
        self._cards: dict[int, Card] = {}
        self._splitters: dict[int, UtilisationSplitter] = defaultdict(UtilisationSplitter)
        self._unowned_before_mib: dict[int, int] = {}
        self._loads: dict[tuple[int, str, int], float] = {}
        self._earlier_loads: dict[tuple[int, str, int], float] = {}

    def attribution(
        self, reading: Reading, owners: Sequence[JobOnGpus], vacated: Collection[int], fallback_mib: tuple[int, bool]
    ) -> Attribution:
        """`vacated` are cards that a job left during the reading. `fallback_mib` is from `fallback_size`."""
        self._earlier_loads, self._loads = self._loads, {}
        shares: dict[int, dict[int, Share]] = defaultdict(dict)
        reading = renumber(reading, self._numbers)
        for gpu in reading.gpus:
            card = self._describe(gpu, fallback_mib)
            if not gpu.problem:
                card = self._share_out(card, gpu, owners, gpu.index in vacated, shares)
            self._cards[gpu.index] = card
        read = {gpu.index for gpu in reading.gpus}
        cards = []
        for index, card in sorted(self._cards.items()):
            if index not in read:
                card = replace(card, unavailable=LOST, outsiders=())
            cards.append(replace(card, unavailable=reading.problem or card.unavailable))
        return Attribution(reading, cards, shares)

    def _describe(self, gpu: GpuReading, fallback_mib: tuple[int, bool]) -> Card:
        """A card that has failed keeps its name and size, so that requests that need it can still wait."""
        known = self._cards.get(gpu.index) or Card(index=gpu.index, uuid="", name="unknown", capacity_mib=0)
        card = replace(known, uuid=gpu.uuid or known.uuid, name=gpu.name or known.name, outsiders=())
        if gpu.problem:
            return replace(card, unavailable=gpu.problem)
        capacity_mib, shareable = (gpu.capacity_mib, True) if gpu.capacity_mib else fallback_mib
        return replace(
            card,
            cuda_name=gpu.cuda_name,
            capacity_mib=capacity_mib,
            one_process=gpu.one_process or not shareable,
            distances=gpu.distances,
            unavailable=None,
        )

    def _share_out(
        self,
        card: Card,
        gpu: GpuReading,
        owners: Sequence[JobOnGpus],
        vacated: bool,
        shares: dict[int, dict[int, Share]],
    ) -> Card:
        our_pids = {p.pid for p in gpu.processes or () if any(p.pid in owner.pids for owner in owners)}
        splitter = self._splitters[gpu.index]
        utilisation = splitter.split(gpu, our_pids, vacated, time.monotonic())
        ours: dict[int, list[GpuProcess]] = defaultdict(list)
        outsiders: list[Outsider] = []
        nameless: list[GpuProcess] = []  # of another pid namespace, hidden from us, or just gone
        explained_mib = 0
        for process in gpu.processes or ():
            if job := next((owner.job for owner in owners if process.pid in owner.pids), None):
                ours[job].append(process)
            elif outsider := _identify(process):
                load = self._smooth((card.index, "pid", process.pid), utilisation[process.pid])
                outsiders.append(replace(outsider, util=round(load)))
            elif not vacated:
                nameless.append(process)
                continue
            explained_mib += process.mib or 0

        used_mib = sum(process.mib or 0 for process in gpu.processes or ()) if gpu.used_mib is None else gpu.used_mib
        unowned_mib = max(0, used_mib - explained_mib)
        sizeless = any(process.mib is None for process in gpu.processes or ())
        # Whether some memory on the card cannot be traced to a process.
        untraced = bool(nameless) or sizeless or gpu.processes is None or unowned_mib > OVERHEAD_MIB * (1 + len(ours))
        unowned_util = splitter.unlisted if gpu.processes is None else sum(utilisation[p.pid] for p in nameless)

        unseen = []
        for owner in owners:
            processes = ours.get(owner.job, [])
            if card.index in owner.gpus or processes:
                share = self._share_of(owner.job, gpu, processes, utilisation, untraced)
                shares[owner.job][card.index] = share
                if share.mib is None and card.index in owner.gpus:
                    unseen.append(owner)
        for owner in unseen:
            if unowned_util:
                load = self._smooth((card.index, "unseen", owner.job), unowned_util / len(unseen))
                shares[owner.job][card.index] = replace(shares[owner.job][card.index], load=load)

        if not untraced:
            self._unowned_before_mib[card.index] = 0
            return replace(card, capacity_mib=card.capacity_mib - unowned_mib, outsiders=tuple(outsiders))
        # Untraced memory that predates our jobs is an outsider's. The rest is theirs, up to what they reserved.
        if unseen or vacated:
            theirs_mib = sum(owner.reserved_mib or card.capacity_mib for owner in unseen)
            before_mib = min(self._unowned_before_mib.get(card.index, 0), unowned_mib)
            unowned_mib = before_mib if vacated else max(before_mib, unowned_mib - theirs_mib)
            unowned_util = 0
        self._unowned_before_mib[card.index] = unowned_mib
        if unowned_mib:
            load = self._smooth((card.index, "unowned", 0), unowned_util)
            only_drawing = bool(gpu.processes) and all(p.graphics for p in gpu.processes or () if p.pid not in our_pids)
            outsiders.append(
                Outsider(user=None, what="unknown", pid=None, mib=unowned_mib, util=round(load), graphics=only_drawing)
            )
        return replace(card, outsiders=tuple(outsiders))

    def _share_of(
        self, job: int, gpu: GpuReading, processes: list[GpuProcess], utilisation: dict[int, float], untraced: bool
    ) -> Share:
        if not processes:
            return Share(mib=None, util=None, load=None) if untraced else Share(mib=0, util=0, load=None)
        sizes = [process.mib for process in processes if process.mib is not None]
        util = sum(utilisation[process.pid] for process in processes)
        computing = [process for process in gpu.processes or () if not process.graphics]
        alone = all(process in processes for process in computing)
        told_apart = gpu.util is not None and (alone or not gpu.util or any(p.util for p in computing))
        return Share(
            mib=sum(sizes) if len(sizes) == len(processes) else None,
            util=round(util) if told_apart else None,
            load=None if gpu.util is None else self._smooth((gpu.index, "job", job), util),
            pids=tuple(process.pid for process in processes),
        )

    def _smooth(self, key: tuple[int, str, int], util: float) -> float:
        before = self._earlier_loads.get(key, util)
        self._loads[key] = before + SMOOTHING * (util - before)
        return self._loads[key]


def _identify(listed: GpuProcess) -> Outsider | None:
    process, uid = read_process(listed.pid), owner_of(listed.pid)
    if not process or uid is None:
        return None
    container = container_of(listed.pid)
    # A container's root says nothing of who started it.
    user = None if container and uid == 0 else user_name(uid)
    name = printable(f"container {container}" if container else process.name)
    return Outsider(user=user, what=name, pid=listed.pid, mib=listed.mib or 0, graphics=listed.graphics)


def with_neighbours(
    cards: Iterable[Card], reservations: Sequence[tuple[int, Reservation]], table: ProcessTable
) -> list[Card]:
    """Counts what other daemons have reserved and their jobs have not yet taken."""
    trees = [
        {process.id.pid for process in table.trees([reservation.worker])} if reservation.worker else set()
        for _, reservation in reservations
    ]
    counted = []
    for card in cards:
        promised: dict[int, int] = defaultdict(int)
        for (uid, reservation), pids in zip(reservations, trees, strict=True):
            if card.uuid in reservation.gpus:
                taken_mib = sum(outsider.mib for outsider in card.outsiders if outsider.pid in pids)
                promised[uid] += max(0, (reservation.mib or card.capacity_mib) - taken_mib)
        extra = [
            Outsider(user=user_name(uid), what="another queue", pid=None, mib=min(mib, card.capacity_mib))
            for uid, mib in promised.items()
            if mib
        ]
        counted.append(replace(card, outsiders=(*card.outsiders, *extra)) if extra else card)
    return counted
