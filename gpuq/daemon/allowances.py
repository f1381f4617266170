"""Tells `--mem auto` jobs how far they may grow, and takes that room back before it goes to anyone else.

Each has a file that only the daemon writes. Its processes follow the file, and say so in their reports.
"""

import asyncio
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpuq.caps.hook.allowance import FILE_BYTES
from gpuq.caps.peaks import Report, read_all_reports, read_reports
from gpuq.daemon.run import RunningAttempt
from gpuq.scheduler.capacity import as_running
from gpuq.scheduler.growth import allowances
from gpuq.scheduler.snapshot import RunningJob, Snapshot, Start
from gpuq.units import MIB

# A process that has not followed by then is stopped or stuck, and its memory is counted as it stands.
PATIENCE_S = 3
SOONEST_LOOK_S = 0.01
# How long the answer to a submit waits for a start that is held up here. A client that may not wait takes "queued"
# for a lack of room, so the answer about an attached job outlasts a process that does not follow.
ANSWER_PATIENCE_S, ATTACHED_PATIENCE_S = 1, 4 * PATIENCE_S

log = logging.getLogger(__name__)


class Allowances:
    def __init__(self, folder: Path, runs: Mapping[int, RunningAttempt], wake: Callable[[], None]) -> None:
        self._folder, self._runs, self._wake = folder, runs, wake
        self._written: dict[int, dict[str, int]] = {}  # by job, then by GPU UUID
        self._lowered_at: dict[int, float] = {}  # of the jobs that have yet to follow
        self._timer: asyncio.TimerHandle | None = None
        self._no_start_waits = asyncio.Event()
        self._no_start_waits.set()
        with suppress(OSError):  # an earlier daemon's
            self._written = {int(name): {} for name in os.listdir(folder) if name.isdecimal()}

    def file_of(self, job_id: int) -> str | None:
        return str(self._folder / str(job_id)) if job_id in self._written else None

    def forget_ended(self) -> None:
        self._no_start_waits.set()
        for job_id in self._written.keys() - self._runs.keys():
            del self._written[job_id]
            self._lowered_at.pop(job_id, None)
            with suppress(OSError):
                os.unlink(self._folder / str(job_id))

    async def made_way(self, attached: bool = False) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(ATTACHED_PATIENCE_S if attached else ANSWER_PATIENCE_S):
                while not self._no_start_waits.is_set():
                    await self._no_start_waits.wait()

    def make_way(
        self, snapshot: Snapshot, running: Sequence[RunningJob], starts: Sequence[Start], now: float
    ) -> list[Start]:
        """Returns the starts whose room is free now. The others are planned again in a moment."""
        coming = [
            as_running(snapshot.backlog[start.job], start.gpus, start.reserved_mib, now, start.short)
            for start in starts
        ]
        jobs, uuids = [*running, *coming], {card.index: card.uuid for card in snapshot.cards}
        if not any(job.resources.auto_mem for job in jobs):
            return list(starts)
        wanted = defaultdict[int, dict[str, int]](dict)
        for card in snapshot.cards:
            for job_id, mib in allowances(card, jobs).items() if card.capacity_mib else ():
                wanted[job_id][card.uuid] = mib
        # Nobody is given more of a card until all on it have made do with less.
        unsettled: set[str] = set()
        for job_id in wanted.keys() & self._runs.keys():
            unsettled |= self._lower(self._runs[job_id], wanted[job_id])
        ready = [start for start in starts if unsettled.isdisjoint(uuids[index] for index in start.gpus)]
        for job_id in wanted.keys() & {*self._runs, *(start.job for start in ready)}:
            kept = {uuid: mib for uuid, mib in self._written.get(job_id, {}).items() if uuid in unsettled}
            self._write(job_id, wanted[job_id] | kept)
        if len(ready) < len(starts):
            self._no_start_waits.clear()
        if unsettled:
            self._look_again()
        return ready

    def _lower(self, run: RunningAttempt, wanted: Mapping[str, int]) -> set[str]:
        """Returns the GPUs on which the job may still take more than it is to have."""
        job_id, now = run.job.id, time.monotonic()
        written = self._written.get(job_id, {})
        lowered = {uuid: min(mib, written.get(uuid, mib)) for uuid, mib in wanted.items()}
        if lowered != written:
            self._write(job_id, lowered)
            self._lowered_at.setdefault(job_id, now)
        if job_id not in self._lowered_at:
            return set()
        obeyed = [report.allowance for report in _live_reports(run)]
        over = {uuid for sizes in obeyed for uuid, mib in wanted.items() if sizes.get(uuid, 0) > mib * MIB}
        if not over:
            del self._lowered_at[job_id]
            run.keeps_cache = False
        elif now - self._lowered_at[job_id] > PATIENCE_S:
            # Once more, so that the plan is made again without its cache.
            over, run.keeps_cache = set() if run.keeps_cache else over, True
        return over

    def _look_again(self) -> None:
        if self._timer:
            self._timer.cancel()
        waited_s = time.monotonic() - max(self._lowered_at.values())
        self._timer = asyncio.get_running_loop().call_later(max(SOONEST_LOOK_S, waited_s / 4), self._wake)

    def _write(self, job_id: int, sizes: dict[str, int]) -> None:
        """In place, so that it needs no free space once it exists."""
        if sizes == self._written.get(job_id):
            return
        try:
            if job_id not in self._written:
                self._folder.mkdir(exist_ok=True)
                self._folder.chmod(0o711)
            with open(os.open(self._folder / str(job_id), os.O_WRONLY | os.O_CREAT, 0o644), "wb", 0) as file:
                os.fchmod(file.fileno(), 0o644)  # past the umask
                file.write(json.dumps(sizes).ljust(FILE_BYTES).encode())
            self._written[job_id] = sizes
        except OSError as error:
            log.warning("Job %d keeps the GPU memory limit that it has: %s", job_id, error)


def _live_reports(run: RunningAttempt) -> list[Report]:
    """A new process is in no sample yet, and a stopped one writes nothing."""
    folder, now = run.launch.peaks_folder, time.monotonic()
    sampled = read_reports(folder, run.job.account.uid, {pid for share in run.shares.values() for pid in share.pids})
    return [*(sampled or {}).values(), *(each for each in read_all_reports(folder) if now - each.last_s < PATIENCE_S)]
