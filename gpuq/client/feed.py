"""The live picture behind `top`, `status --watch` and the dashboard. It never starts a daemon, and outlasts one."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import psutil

from gpuq.client.connection import Client
from gpuq.errors import GpuqError
from gpuq.home import Home
from gpuq.models.timeline import KEPT_PULSES, PULSE_EVERY_S, Pulse, Pulses, pulse_of
from gpuq.models.views import GpuView, Status
from gpuq.protocol import Look, ReadPulses
from gpuq.units import MIB

if TYPE_CHECKING:
    from gpuq.client.lookout import Lookout

REFRESH_S = 2
PATIENCE_S = 5
# An idle daemon samples seldom. A reading stands until the next, unless nobody was watching for this long.
STALE_S = 15


@dataclass(frozen=True, kw_only=True)
class Picture:
    status: Status
    connected: bool  # without a daemon, it has the cards alone, and a notice that says so
    pulses: Sequence[Pulse]
    cpu_percent: float
    ram_used_mib: int
    ram_total_mib: int
    # By host. No daemon keeps these, so they begin when the viewer did.
    pulses_elsewhere: Mapping[str, Sequence[Pulse]] = field(default_factory=dict)

    def util_curve(self, gpu: GpuView, columns: int) -> list[int | None]:
        return self._curve(lambda pulse: pulse.util, gpu, columns)

    def memory_curve(self, gpu: GpuView, columns: int) -> list[int | None]:
        return self._curve(lambda pulse: pulse.used_mib, gpu, columns)

    def _curve(self, figures: Callable[[Pulse], Sequence[int | None]], gpu: GpuView, columns: int) -> list[int | None]:
        """A column for each `PULSE_EVERY_S`, ending now."""
        values: list[int | None] = []
        here = self.status.here
        pulses = reversed(
            self.pulses if not here or gpu.host == here.name else self.pulses_elsewhere.get(gpu.host or "", ())
        )
        pulse = next(pulses, None)
        # On a fixed grid, so that the curve scrolls without changing shape.
        latest = (self.status.now // PULSE_EVERY_S + 1) * PULSE_EVERY_S
        for column in range(columns):
            moment = latest - column * PULSE_EVERY_S
            while pulse and pulse.at > moment:
                pulse = next(pulses, None)
            cards = figures(pulse) if pulse and moment - pulse.at <= STALE_S else ()
            values.append(cards[gpu.index] if gpu.index < len(cards) else None)
        return values[::-1]


def connect(home: Home) -> Client:
    client = Client(home)
    client.socket.settimeout(PATIENCE_S)
    return client


class Feed:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._pulses: deque[Pulse] = deque(maxlen=KEPT_PULSES)
        self._elsewhere: dict[str, deque[Pulse]] = defaultdict(lambda: deque(maxlen=KEPT_PULSES))
        self._lookout: Lookout | None = None
        self._cpu_ticks = 0.0, 0.0

    def __enter__(self) -> "Feed":
        return self

    def __exit__(self, *_: object) -> None:
        self._release_driver()

    def read(self, look: Look) -> Picture:
        try:
            status, connected = self._from_daemon(look), True
        except GpuqError as error:
            status, connected = self._from_driver(str(error)), False
        memory = psutil.virtual_memory()
        return Picture(
            status=status,
            connected=connected,
            pulses=tuple(self._pulses),
            pulses_elsewhere={host: tuple(pulses) for host, pulses in self._elsewhere.items()},
            cpu_percent=self._cpu_percent(),
            ram_used_mib=(memory.total - memory.available) // MIB,
            ram_total_mib=memory.total // MIB,
        )

    def _from_daemon(self, look: Look) -> Status:
        with connect(self._home) as client:
            status = client.call(look, Status)
            self._pulses += client.call(ReadPulses(after=self._pulses[-1].at if self._pulses else 0), Pulses).pulses
        self._release_driver()
        self._note_other_hosts(status)
        return status

    def _note_other_hosts(self, status: Status) -> None:
        for host in status.hosts:
            if not host.here:
                pulses = self._elsewhere[host.name]
                if pulses and pulses[-1].at // PULSE_EVERY_S == status.now // PULSE_EVERY_S:
                    pulses.pop()
                cards = [(gpu.util, gpu.taken_mib) for gpu in status.gpus_of(host) if not host.silence]
                pulses.append(pulse_of(status.now, cards))

    def _from_driver(self, why: str) -> Status:
        from gpuq.client.lookout import Lookout  # a viewer seldom needs the machine's readers

        self._lookout = self._lookout or Lookout(self._home)
        gpus, reading = self._lookout.look()
        now = time.time()
        self._pulses.append(pulse_of(now, [(gpu.util, gpu.used_mib) for gpu in reading.gpus]))
        problems = [f"No GPU can be used: {reading.problem}."] if reading.problem else []
        return Status(now=now, gpus=tuple(gpus), jobs=(), notices=(why, *problems))

    def _release_driver(self) -> None:
        if self._lookout:
            self._lookout.close()
            self._lookout = None

    def _cpu_percent(self) -> float:
        """Since the last call. psutil's own figure is kept by thread, and a web server has many."""
        times = psutil.cpu_times()
        total = sum(times) - times.guest - times.guest_nice
        busy = total - times.idle - times.iowait
        (earlier_busy, earlier_total), self._cpu_ticks = self._cpu_ticks, (busy, total)
        return min(100, max(0, 100 * (busy - earlier_busy) / (total - earlier_total or 1)))
