"""`gpuq adopt`: makes a job of a process that is already running."""

import math
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.monitor import SLOW_S, Monitor
from gpuq.daemon.requests.submit import Submissions
from gpuq.daemon.scheduler import Scheduler
from gpuq.errors import Refused
from gpuq.host.accounts import group_names
from gpuq.host.processes import ProcessId, owner_of
from gpuq.models.views import Shown
from gpuq.protocol import Adopt
from gpuq.scheduler.admission import gpu_quota
from gpuq.scheduler.capacity import card_loads
from gpuq.scheduler.snapshot import Snapshot, Start
from gpuq.text import count
from gpuq.units import format_room, format_size


@dataclass
class Adoptions:
    job_table: JobTable
    attempts: Attempts
    monitor: Monitor
    scheduler: Scheduler
    submissions: Submissions

    async def adopt(self, caller: Caller, request: Adopt) -> Shown:
        """It has no place in the queue: it already runs, so it either has room where it is or is refused."""
        await self.monitor.fresh(0)
        process, mem_mib = ProcessId(*request.process), request.job.resources.mem_mib
        gpus = self._gpus_with_room(caller, process, mem_mib)
        job = request.job.but(
            resources=request.job.resources.but(gpus=len(gpus), gpu_ids=gpus, auto_mem=False),
            command=request.job.command.but(attached="adopted"),
            held=True,
            dry_run=False,
        )
        job_id = (await self.submissions.submit(replace(caller, pid=process.pid), job)).id or 0
        try:
            # Other jobs may have started while this one was being stored.
            if self._gpus_with_room(caller, process, mem_mib) != gpus or job_id not in self.job_table.waiting_attached:
                raise Refused(f"Process {process.pid} changed while it was being adopted: try again.")
        except Refused:
            self.submissions.changes.end(job_id, "it could not be adopted")
            raise
        start = Start(job=job_id, gpus=gpus, reserved_mib=mem_mib, why=f"process {process.pid} was adopted there")
        self.attempts.start(start, self.monitor.cards, time.time(), allowance_file=None)
        self.scheduler.step()
        await self.job_table.flush()
        self.monitor.wake()
        await self.monitor.next_sample(SLOW_S)  # until then, its memory counts as an outsider's too
        return self.submissions.viewer_for(caller).shown(await self.submissions.lookup.find(job_id))

    def _gpus_with_room(self, caller: Caller, process: ProcessId, mem_mib: int | None) -> tuple[int, ...]:
        pids, snapshot = self._pids(caller, process), self.scheduler.snapshot()
        held_mib = {
            card.index: sum(sizes)
            for card in snapshot.cards
            if (sizes := [outsider.mib for outsider in card.outsiders if outsider.pid in pids])
        }
        if not held_mib:
            raise Refused(f"Process {process.pid} is on no GPU: adopt it once `gpuq status` lists it.")
        cards = [
            replace(card, outsiders=tuple(outsider for outsider in card.outsiders if outsider.pid not in pids))
            for card in snapshot.cards
        ]
        _check_room(replace(snapshot, cards=cards), held_mib, mem_mib)
        _check_rights(snapshot, caller, held_mib)
        return tuple(held_mib)

    def _pids(self, caller: Caller, process: ProcessId) -> set[int]:
        pid, uid = process.pid, caller.account.uid
        if not process.alive:
            raise Refused(f"The daemon sees no process {pid}: give a pid from `gpuq status`, on this machine.")
        if owner_of(pid) != uid:
            raise Refused(f"Process {pid} is not yours: only its owner can adopt it.")
        self.attempts.table.refresh()
        pids = {each.id.pid for each in self.attempts.table.trees([pid]) if owner_of(each.id.pid) == uid}
        if os.getpid() in pids:
            raise Refused(f"Process {pid} runs gpuq's daemon: give the pid that `gpuq status` lists.")
        for run in self.attempts.all:
            if any(each.id.pid in pids for each in run.processes.find(refresh=False)):
                raise Refused(f"Process {pid} is or runs job {run.job.id} already: see `gpuq show {run.job.id}`.")
        return pids


def _check_room(snapshot: Snapshot, held_mib: Mapping[int, int], mem_mib: int | None) -> None:
    """`snapshot` is without the process."""
    most_mib = max(held_mib.values())
    if mem_mib and mem_mib < most_mib:
        advice = f"ask for --mem {math.ceil(most_mib / 1024)}G or more"
        raise Refused(
            f"It holds {format_size(most_mib)} already, which is over --mem {format_size(mem_mib)}: {advice}."
        )
    for card, load in zip(snapshot.cards, card_loads(snapshot), strict=True):
        if card.index not in held_mib:
            continue
        if problem := snapshot.paused or card.unavailable:
            raise Refused(f"GPU {card.index} takes no jobs now ({problem}): adopt it when that is over.")
        # As for any job, a desktop does not keep it from having a whole card.
        is_free = (
            not load.promised_mib and load.outside_mib * 100 < card.capacity_mib * snapshot.rules.idle_outsider_percent
        )
        if mem_mib > load.room_mib if mem_mib else not is_free:
            fits = load.room_mib >= most_mib
            advice = (
                f"ask for at most --mem {format_room(load.room_mib)}" if fits else "try again when others have ended"
            )
            raise Refused(f"GPU {card.index} has only {format_size(load.room_mib)} for it: {advice}.")


def _check_rights(snapshot: Snapshot, caller: Caller, gpus: Collection[int]) -> None:
    user = caller.account.name
    for booking in snapshot.bookings:
        if booking.user != user and booking.begins_at <= time.time() and set(booking.gpus) & set(gpus):
            raise Refused(f"Its GPU is booked for {booking.user}: stop it, and submit it to the queue.")
    cards = {*gpus, *(index for job in snapshot.running if job.user == user for index in job.gpus)}
    quota = gpu_quota(user, group_names(caller.account), snapshot.rules)
    if len(cards) + snapshot.cards_elsewhere.get(user, 0) > quota:
        raise Refused(
            f"That would pass your quota of {count(int(quota), 'GPU')} at once: adopt it when a job has ended."
        )
