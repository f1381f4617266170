"""Which waiting jobs start now, and where."""

from __future__ import annotations

from enum import Enum, auto

from gpuq.policy.admission import gpu_quota
from gpuq.policy.box import Box, Slot
from gpuq.policy.fairshare import AHEAD_S, standings
from gpuq.policy.keeping import Keep, expected_seconds, keep_for
from gpuq.policy.placement import best
from gpuq.policy.sizing import Need, need_of
from gpuq.policy.snapshot import Snapshot, Start, Waiting


class Obstacle(Enum):
    SWEEP = auto()
    CPU = auto()
    RAM = auto()
    ROOM = auto()
    KEPT = auto()
    QUOTA = auto()


def plan(snapshot: Snapshot, now: float) -> list[Start]:
    if snapshot.paused or not snapshot.backlog:
        return []
    return Round(snapshot, now).starts


class Round:
    """One pass over the waiting jobs, in fair-share order."""

    def __init__(self, snapshot: Snapshot, now: float) -> None:
        self.snapshot, self.now = snapshot, now
        self.box = Box(snapshot)
        self.standing = standings(snapshot)
        self.starts: list[Start] = []
        self.keep: Keep | None = None
        tried: set[int] = set()
        started: set[int] = set()
        lines = {user: snapshot.backlog.candidates(user) for user in snapshot.backlog.users()}
        while lines:
            user = min(
                lines, key=lambda user: (not lines[user][0].front, self.standing[user], lines[user][0].id)
            )
            job = lines[user].pop(0)
            tried.add(job.id)
            need = need_of(job, snapshot)
            found = self.place(job, need)
            if not isinstance(found, Obstacle):
                gpus = tuple(sorted(slot.card.index for slot in found))
                mib = need.mib if gpus else None
                self.starts.append(Start(job=job.id, gpus=gpus, reserved_mib=mib, why="the most room"))
                self.box.start(job, gpus, mib, now)
                self.standing[user] += AHEAD_S * sum(
                    (mib or s.card.capacity_mib) / s.card.capacity_mib for s in found
                )
                started.add(job.id)
                lines[user] = [
                    job for job in snapshot.backlog.candidates(user, started) if job.id not in tried
                ]
            elif self.keep is None and found in (Obstacle.ROOM, Obstacle.RAM):
                self.keep = keep_for(job, need, self.box, now)
            if not lines[user]:
                del lines[user]

    def place(self, job: Waiting, need: Need) -> list[Slot] | Obstacle:
        box, wanted = self.box, job.resources.gpus
        if job.max_running and box.sweeps[job.sweep] >= job.max_running:
            return Obstacle.SWEEP
        if job.resources.ram_mib and job.resources.ram_mib > box.ram_mib:
            return Obstacle.RAM
        if not wanted:
            return [] if box.cpu_places > 0 else Obstacle.CPU
        slots = [slot for slot in box.slots_for(job) if slot.fits(need)]
        if len(slots) < wanted:
            return Obstacle.ROOM
        if self.keep and self.now + expected_seconds(job, self.snapshot) > self.keep.until:
            slots = [slot for slot in slots if slot.card.index not in self.keep.gpus]
            if len(slots) < wanted:
                return Obstacle.KEPT
        own = box.cards_of[job.user]
        more = gpu_quota(job.user, job.groups, self.snapshot.rules) - len(own)
        slots.sort(key=self._preference)
        if more < wanted:
            new = [slot for slot in slots if slot.card.index not in own][: max(0, int(more))]
            slots = [slot for slot in slots if slot.card.index in own] + new
        return best(slots, wanted, self._preference) if len(slots) >= wanted else Obstacle.QUOTA

    def _preference(self, slot: Slot) -> tuple[float, ...]:
        return slot.util > self.snapshot.rules.busy_percent, -slot.room_mib
