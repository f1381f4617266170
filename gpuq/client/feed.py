"""Reads the state that `top`, `status --watch` and the dashboard show.

It never starts a daemon. While there is none, it reads the driver itself.
"""

import asyncio
import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from gpuq.client.availability import jobs_may_run
from gpuq.client.connection import Client, NotRunning
from gpuq.config import read_settings
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.host.attribution import Attributor
from gpuq.host.reading import Reading
from gpuq.host.sampler import Sampler
from gpuq.host.without_daemon import gpu_views, without_jobs
from gpuq.models.settings import Settings
from gpuq.models.timeline import GPU_SAMPLE_EVERY_S, KEPT_GPU_SAMPLES, GpuSample, GpuSamples, gpu_sample_of
from gpuq.models.views import GpuView, Status
from gpuq.protocol import Look, ReadGpuSamples
from gpuq.units import MIB


class GpuReader:
    """Reads the GPUs while there is no daemon."""

    def __init__(self, home: Home) -> None:
        self._settings = Settings()
        with suppress(GpuqError, OSError):  # the daemon reports a bad file
            self._settings = read_settings(home.config)
        self._loop, self._sampler, self._attributor = asyncio.new_event_loop(), Sampler(), Attributor()

    def read(self) -> tuple[list[GpuView], Reading]:
        reading = self._sample()
        return gpu_views(without_jobs(reading, self._settings, self._attributor), reading), reading

    def _sample(self) -> Reading:
        # The sampler's process inherits this mask. Without it, Ctrl-C would make that process print a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            timeout_s = self._settings.host.driver_timeout_s
            return self._loop.run_until_complete(self._sampler.read(timeout_s, afresh=self._sampler.troubled))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self._loop.run_until_complete(self._sampler.close())
        self._loop.close()


REFRESH_S = 2
ANSWER_TIMEOUT_S = 5
# An idle daemon samples seldom, so a curve repeats each sample until the next. After this long it shows a gap.
STALE_S = 15


@dataclass(frozen=True, kw_only=True)
class LiveView:
    status: Status
    connected: bool  # if False, the status has only the GPUs and a notice that there is no daemon
    gpu_samples: Sequence[GpuSample]
    cpu_percent: float
    ram_used_mib: int
    ram_total_mib: int
    # Other hosts' samples, by host. No daemon keeps these, so they begin when the view was opened.
    gpu_samples_elsewhere: Mapping[str, Sequence[GpuSample]] = field(default_factory=dict)

    def util_curve(self, gpu: GpuView, columns: int) -> list[int | None]:
        return self._curve(lambda gpu_sample: gpu_sample.util, gpu, columns)

    def memory_curve(self, gpu: GpuView, columns: int) -> list[int | None]:
        return self._curve(lambda gpu_sample: gpu_sample.used_mib, gpu, columns)

    def _curve(
        self, figures: Callable[[GpuSample], Sequence[int | None]], gpu: GpuView, columns: int
    ) -> list[int | None]:
        """Returns a value for each `GPU_SAMPLE_EVERY_S`, ending now."""
        values: list[int | None] = []
        here = self.status.here
        gpu_samples = reversed(
            self.gpu_samples
            if not here or gpu.host == here.name
            else self.gpu_samples_elsewhere.get(gpu.host or "", ())
        )
        gpu_sample = next(gpu_samples, None)
        # The moments lie on a fixed grid, so that the curve scrolls without changing shape.
        latest = (self.status.now // GPU_SAMPLE_EVERY_S + 1) * GPU_SAMPLE_EVERY_S
        for column in range(columns):
            moment = latest - column * GPU_SAMPLE_EVERY_S
            while gpu_sample and gpu_sample.at > moment:
                gpu_sample = next(gpu_samples, None)
            cards = figures(gpu_sample) if gpu_sample and moment - gpu_sample.at <= STALE_S else ()
            values.append(cards[gpu.index] if gpu.index < len(cards) else None)
        return values[::-1]


def connect(home: Home) -> Client:
    client = Client(home)
    client.socket.settimeout(ANSWER_TIMEOUT_S)
    return client


def public_words(error: GpuqError) -> str:
    """For people who may have no account here. The error's own words can name the daemon's files."""
    if isinstance(error, Refused):
        return str(error)
    return "The daemon is not running." if isinstance(error, NotRunning) else "The daemon or its store does not answer."


class Feed:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._gpu_samples: deque[GpuSample] = deque(maxlen=KEPT_GPU_SAMPLES)
        self._elsewhere: dict[str, deque[GpuSample]] = defaultdict(lambda: deque(maxlen=KEPT_GPU_SAMPLES))
        self._gpu_reader: GpuReader | None = None
        self._cpu_ticks = 0.0, 0.0

    def __enter__(self) -> Feed:
        return self

    def __exit__(self, *_: object) -> None:
        self._release_driver()

    def read(self, look: Look) -> LiveView:
        try:
            status, connected = self._from_daemon(look), True
        except GpuqError as error:
            status, connected = self._from_driver(public_words(error) if look.public else str(error)), False
        memory = psutil.virtual_memory()
        return LiveView(
            status=status,
            connected=connected,
            gpu_samples=tuple(self._gpu_samples),
            gpu_samples_elsewhere={host: tuple(gpu_samples) for host, gpu_samples in self._elsewhere.items()},
            cpu_percent=self._cpu_percent(),
            ram_used_mib=(memory.total - memory.available) // MIB,
            ram_total_mib=memory.total // MIB,
        )

    def _from_daemon(self, look: Look) -> Status:
        with connect(self._home) as client:
            status = client.call(look, Status)
            self._gpu_samples += client.call(
                ReadGpuSamples(after=self._gpu_samples[-1].at if self._gpu_samples else 0), GpuSamples
            ).gpu_samples
        self._release_driver()
        self._note_other_hosts(status)
        return status

    def _note_other_hosts(self, status: Status) -> None:
        for host in status.hosts:
            if not host.here:
                gpu_samples = self._elsewhere[host.name]
                if gpu_samples and gpu_samples[-1].at // GPU_SAMPLE_EVERY_S == status.now // GPU_SAMPLE_EVERY_S:
                    gpu_samples.pop()
                cards = [(gpu.util, gpu.taken_mib) for gpu in status.gpus_of(host) if not host.silence]
                gpu_samples.append(gpu_sample_of(status.now, cards))

    def _from_driver(self, why: str) -> Status:
        self._gpu_reader = self._gpu_reader or GpuReader(self._home)
        gpus, reading = self._gpu_reader.read()
        now = time.time()
        self._gpu_samples.append(gpu_sample_of(now, [(gpu.util, gpu.used_mib) for gpu in reading.gpus]))
        problems = [f"No GPU can be used: {reading.problem}."] if reading.problem else []
        if jobs_may_run(self._home):
            gpus = [gpu.but(room_mib=None, used_mib=None, reserved_mib=None, outside_mib=None) for gpu in gpus]
            problems += ["Until it is back, it is not known which processes are jobs, nor what is free."] * bool(gpus)
        return Status(now=now, gpus=tuple(gpus), jobs=(), notices=(why, *problems))

    def _release_driver(self) -> None:
        if self._gpu_reader:
            self._gpu_reader.close()
            self._gpu_reader = None

    def _cpu_percent(self) -> float:
        """The mean since the last call. psutil keeps its own figure for each thread, and a web server has many."""
        times = psutil.cpu_times()
        total = sum(times) - times.guest - times.guest_nice
        busy = total - times.idle - times.iowait
        (earlier_busy, earlier_total), self._cpu_ticks = self._cpu_ticks, (busy, total)
        return min(100, max(0, 100 * (busy - earlier_busy) / (total - earlier_total or 1)))
