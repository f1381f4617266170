"""Polls the driver, the one thing that sends no events, and keeps the latest picture of the cards."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import psutil

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.cuda_check import CudaCheck
from gpuq.daemon.inspection import Inspector
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.run import RunningAttempt
from gpuq.daemon.state import DaemonState
from gpuq.execution.attempt_files import Stage
from gpuq.host.attribution import Attribution, Attributor, JobOnGpus, fallback_size
from gpuq.host.reading import Reading
from gpuq.host.sampler import Sampler
from gpuq.models.usage import CONCLUSIVE_S
from gpuq.scheduler.snapshot import Card
from gpuq.store.records import WHOLE_MACHINE
from gpuq.units import MIB

# A short job would end between two ordinary samples, with its peak unseen.
YOUNG_S, YOUNG_EVERY_S = 10, 0.2
IDLE_EVERY_S = 5
TROUBLED_EVERY_S = 2
# The driver is opened anew this often, since a process that has it open cannot tell that a new one would fail to.
AFRESH_EVERY_S = 60
SLOW_S = 0.5
JUST_READ_S = 0.1

_NOT_READ_YET = Reading(problem="the NVIDIA driver is still starting")
_RELEASED = Reading(problem="they are drained, and gpuq has let go of the NVIDIA driver")

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self,
        attempts: Attempts,
        job_table: JobTable,
        state: DaemonState,
        configuration: Configuration,
        inspector: Inspector,
        on_sample: Callable[[], None],
    ) -> None:
        self._attempts, self._job_table, self._state = attempts, job_table, state
        self._configuration, self._inspector = configuration, inspector
        self._sampler, self._attributor = Sampler(), Attributor(state.gpu_numbers)
        self.cuda = CudaCheck()
        self._wanted, self._sampled = asyncio.Event(), asyncio.Event()
        self._vacated: set[int] = set()
        self._read_at = self._afresh_at = -math.inf
        self._paused_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._reading_since: float | None = None
        self._on_sample = on_sample
        self.attribution = Attribution(_NOT_READ_YET)
        self._read_ram()

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self._read_at <= 2 * self._configuration.settings.host.sample_every_s + 1

    @property
    def cards(self) -> Sequence[Card]:
        """Nothing is placed by an old reading, nor where CUDA does not start."""
        fresh = self.is_fresh
        if fresh and not self.cuda.problems:
            return self.attribution.cards
        slow = None if fresh else "the NVIDIA driver is slow to answer"
        return [
            replace(card, unavailable=card.unavailable or self.cuda.problems.get(card.uuid) or slow)
            for card in self.attribution.cards
        ]

    def wake(self) -> None:
        self._wanted.set()

    def vacate(self, run: RunningAttempt) -> None:
        if run.job.command.attached == "process":
            # Its process lives on with its memory, which the last reading took for the job's.
            self._read_at = -math.inf
            self.wake()
        else:
            self._vacated |= {*run.job.attempt.gpus, *run.shares}

    def keep_up(self) -> None:
        """Sets the time of the next sample by what runs and waits now."""
        if self._timer:
            self._timer.cancel()
        if not self._reading_since:
            self._timer = asyncio.get_running_loop().call_at(self._paused_at + self._interval_s(), self.wake)

    async def fresh(self, max_age_s: float) -> None:
        """Waits for a recent reading, but not for a driver that hangs."""
        now = time.monotonic()
        if self._vacated:  # the card's own utilisation still includes the job that has left
            max_age_s = min(max_age_s, JUST_READ_S)
        if now - self._read_at <= max_age_s or now - (self._reading_since or now) > SLOW_S:
            return
        if not self._reading_since:
            self.wake()
        await self.next_sample(SLOW_S)

    async def follow_drains(self) -> None:
        """Returns once the driver has been released, or opened again, as the drains now ask."""
        timeout_s = self._configuration.settings.host.driver_timeout_s
        if self._reading_since:  # it began before the change
            await self.next_sample(timeout_s)
        self.wake()
        await self.next_sample(timeout_s)

    async def next_sample(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._sampled.wait()

    async def run(self) -> None:
        try:
            while True:
                self._wanted.clear()
                self._reading_since = time.monotonic()
                try:
                    await self._sample()
                except OSError:
                    log.exception("A sample was lost")
                self._reading_since, self._paused_at = None, time.monotonic()
                self._sampled.set()
                self._sampled = asyncio.Event()
                self._on_sample()
                self.keep_up()
                await self._wanted.wait()
        finally:
            await self._sampler.close()

    def _interval_s(self) -> float:
        every_s = self._configuration.settings.host.sample_every_s
        runs = self._attempts.all
        if self._sampler.troubled:
            return max(every_s, TROUBLED_EVERY_S) if runs or self._job_table.backlog else AFRESH_EVERY_S
        young = any(run.job.attempt.gpus and run.job.attempt.seconds(time.time()) < YOUNG_S for run in runs)
        if young and not self._reset_may_come():  # while a reset may come, each sample costs a new process
            return min(every_s, YOUNG_EVERY_S)
        return every_s if runs or self._job_table.backlog else max(every_s, IDLE_EVERY_S)

    async def _sample(self) -> None:
        self._vacated = set()
        failing = [run for run in self._attempts.all if run.claim.stage is Stage.FAILING and not run.control.examined]
        if self._may_rest():
            self._sampler.release()
            reading = _RELEASED
        else:
            await self._check_cuda(failing)
            reading = await self._read(bool(failing))
        self._read_at = time.monotonic()
        self._read_ram()
        fallback = fallback_size(self._configuration.settings.host.gpu_memory_mib, self.total_ram_mib)
        known = len(self._state.gpu_numbers)
        self.attribution = self._attributor.attribution(reading, self._find_processes(), self._vacated, fallback)
        if len(self._state.gpu_numbers) > known:
            self._state.save()
        self._inspector.inspect(self.attribution, failing, self.cuda.problems)
        if (reading.problem and not self._attempts.by_job) or self._reset_may_come():
            self._sampler.release()

    def _read_ram(self) -> None:
        memory = psutil.virtual_memory()
        self.free_ram_mib, self.total_ram_mib = memory.available // MIB, memory.total // MIB

    def _drained_and_idle(self) -> list[Card]:
        drains, taken = self._state.drains, {index for run in self._attempts.all for index in run.job.attempt.gpus}
        drained = [card for card in self.attribution.cards if WHOLE_MACHINE in drains or card.uuid in drains]
        return [card for card in drained if card.index not in taken]

    def _may_rest(self) -> bool:
        """A drained machine is not sampled, since that could load the driver again in the middle of its upgrade."""
        idle = self._drained_and_idle()
        # Whoever drained the machine wants to see who is still on it, and they hold the driver anyway.
        in_use = any(outsider.pid and not outsider.graphics for card in idle for outsider in card.outsiders)
        return bool(idle) and len(idle) == len(self.attribution.cards) and not in_use

    def _reset_may_come(self) -> bool:
        """No GPU can be reset while the driver is open, so then it is opened only for each reading.

        Nor does an open driver list a GPU that has come back, and jobs would get the others' old indices.
        """
        awaited = any(gpu.faulty or gpu.driver_index is None for gpu in self.attribution.reading.gpus)
        return awaited or bool(self._drained_and_idle())

    async def _check_cuda(self, failing: Sequence[RunningAttempt]) -> None:
        """A job that cannot start CUDA fails, or falls back to the CPU, without ever holding GPU memory."""
        suspects = [run for run in failing if not run.control.usage.peak_mem_mib]
        for run in suspects:
            if run.understands("checking_cuda"):
                self._attempts.tell(run, checking_cuda=True)
        slow = [
            run
            for run in self._attempts.all
            if not (run.cuda_checked or run.control.usage.peak_mem_mib) and run.control.usage.watched_s >= CONCLUSIVE_S
        ]
        if not (suspects or slow or self.cuda.problems):
            return
        usable = {card.index: card.uuid for card in self.attribution.cards if not card.unavailable}
        uuids = [usable.get(index, "") for run in (*suspects, *slow) for index in run.job.attempt.gpus]
        await self.cuda.check(uuids, usable.values(), self._configuration.settings.host.driver_timeout_s)
        for run in slow:
            run.cuda_checked = True
            for problem in {self.cuda.problems.get(usable.get(index, "")) for index in run.job.attempt.gpus} - {None}:
                self._attempts.note(run, f"{problem}, so this job may have fallen back to the CPU")

    async def _read(self, after_failure: bool) -> Reading:
        if self._sampler.troubled:
            # With no driver and no job that wants one, a new process for each sample would be a waste.
            absent = self.attribution.reading.absent and not self.attribution.cards
            if absent and self._attempts.by_job and time.monotonic() - self._afresh_at < AFRESH_EVERY_S:
                return self.attribution.reading
            afresh = True
        else:
            due = self._job_table.backlog and time.monotonic() - self._afresh_at > AFRESH_EVERY_S
            afresh = bool(after_failure or due)
        if afresh or self._afresh_at == -math.inf:
            self._afresh_at = time.monotonic()
        return await self._sampler.read(self._configuration.settings.host.driver_timeout_s, afresh=afresh)

    def _find_processes(self) -> list[JobOnGpus]:
        self._attempts.read_claims()
        if self._attempts.by_job or any(gpu.processes for gpu in self.attribution.reading.gpus):
            self._attempts.table.refresh()
        owners = []
        # A job can hold a reservation of its own inside another, and the inner one owns its processes.
        for run in reversed(self._attempts.all):
            # A process in the reading may have ended since.
            earlier = run.processes.members
            pids = {process.id.pid for process in (*earlier, *run.processes.find(refresh=False))}
            attempt = run.job.attempt
            owners.append(JobOnGpus(job=run.job.id, pids=pids, gpus=attempt.gpus, reserved_mib=attempt.reserved_mib))
        return owners
