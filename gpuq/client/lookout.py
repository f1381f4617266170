"""Watches the cards while no daemon does, through one sampler rather than a new process for each look."""

import asyncio
import signal
from contextlib import suppress

from gpuq.config import read_settings
from gpuq.errors import GpuqError
from gpuq.home import Home
from gpuq.host.attribution import Attributor
from gpuq.host.reading import Reading
from gpuq.host.sampler import Sampler
from gpuq.host.without_daemon import gpu_views, without_jobs
from gpuq.models.settings import Settings
from gpuq.models.views import GpuView


class GpuReader:
    def __init__(self, home: Home) -> None:
        self._settings = Settings()
        with suppress(GpuqError, OSError):  # the daemon reports a bad file
            self._settings = read_settings(home.config)
        self._loop, self._sampler, self._attributor = asyncio.new_event_loop(), Sampler(), Attributor()

    def look(self) -> tuple[list[GpuView], Reading]:
        reading = self._read()
        return gpu_views(without_jobs(reading, self._settings, self._attributor), reading), reading

    def _read(self) -> Reading:
        # Ctrl-C reaches the sampler too, which would print a traceback. It inherits this mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            timeout_s = self._settings.host.driver_timeout_s
            return self._loop.run_until_complete(self._sampler.read(timeout_s, afresh=self._sampler.troubled))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        self._loop.run_until_complete(self._sampler.close())
        self._loop.close()
