"""Prometheus metrics. Labels are cards, people and fixed words: never a job's id or name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuq.models.accounting import WAIT_BOUNDS_S, Totals, Use
from gpuq.models.states import State
from gpuq.models.views import GpuView, HostView, Status
from gpuq.text import printable
from gpuq.ui.wording import kept, open_room_mib
from gpuq.units import MIB


def _bytes(mib: int | None) -> int | None:
    return mib and mib * MIB


_OF_A_GPU: dict[str, tuple[str, Callable[[GpuView], float | None]]] = {
    "available": ("1 if jobs may start on it.", lambda gpu: not gpu.unavailable),
    "jobs": ("Jobs that run on it.", lambda gpu: None if gpu.reserved_mib is None else len(gpu.jobs)),
    "kept": (
        "1 if it is booked, or kept for a waiting job.",
        lambda gpu: None if gpu.reserved_mib is None else bool(kept(gpu)),
    ),
    "memory_capacity_bytes": ("Memory that it offers.", lambda gpu: _bytes(gpu.capacity_mib or None)),
    "memory_taken_bytes": ("Memory in use by anyone.", lambda gpu: _bytes(gpu.taken_mib)),
    "memory_used_bytes": ("Memory in use by jobs.", lambda gpu: _bytes(gpu.used_mib)),
    "memory_reserved_bytes": ("Memory promised to jobs, in use or not.", lambda gpu: _bytes(gpu.reserved_mib)),
    "memory_outside_bytes": ("Memory held outside the queue.", lambda gpu: _bytes(gpu.outside_mib)),
    "memory_free_bytes": (
        "Memory that a new job could be given.",
        lambda gpu: _bytes(open_room_mib(gpu)),
    ),
    "utilization_ratio": ("How busy it is, from 0 to 1.", lambda gpu: gpu.util and gpu.util / 100),
    "temperature_celsius": ("Its temperature.", lambda gpu: gpu.temperature_c),
    "power_watts": ("Its power draw.", lambda gpu: gpu.power_w),
}
_OF_A_PERSON: dict[str, tuple[str, Callable[[Use], float]]] = {
    "reserved_gpu_seconds": ("Time reserved, weighted by the share of the card.", lambda use: use.reserved_s),
    "preemptible_gpu_seconds": ("The part of reserved time that could be taken back.", lambda use: use.preemptible_s),
    "used_gpu_seconds": ("Time at work, weighted by utilisation.", lambda use: use.busy_s),
    "idle_gpu_seconds": ("Reserved time in which the job did nothing on the card.", lambda use: use.idle_s),
    "unmeasured_gpu_seconds": ("Reserved time for which the driver gave no figure.", lambda use: use.unmeasured_s),
    "outside_gpu_seconds": ("Time held outside the queue.", lambda use: use.outside_s),
    "out_of_memory": ("Attempts that ran out of GPU memory.", lambda use: use.out_of_memory),
}


@dataclass
class QueueCollector(Collector):
    status: Status
    totals: Totals | None  # None if the daemon does not answer

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("gpuq_up", "1 if the daemon answers.", value=self.totals is not None)
        # Report this host alone, since Prometheus scrapes each host and adds them up.
        status, here = self.status, self.status.here
        yield from _of_gpus(status.gpus_of(here))
        if self.totals:
            yield from _of_jobs((here or status).counts)
            paused = sum(job.paused for job in status.jobs if not here or job.host == here.name)
            yield GaugeMetricFamily("gpuq_jobs_paused", "Running jobs that are paused.", value=paused)
            yield from _of_people(self.totals)
        if here:
            yield _of_hosts(status.hosts)


def _of_hosts(hosts: Sequence[HostView]) -> Metric:
    family = GaugeMetricFamily("gpuq_peer_reachable", "1 if this host hears from that other one.", labels=["peer"])
    for host in hosts:
        if not host.here:
            family.add_metric([host.name], not host.silence)
    return family


def _of_gpus(gpus: Sequence[GpuView]) -> Iterator[Metric]:
    info = GaugeMetricFamily("gpuq_gpu_info", "Which card has which index.", labels=["gpu", "uuid", "model"])
    for gpu in gpus:
        info.add_metric([str(gpu.index), gpu.uuid, gpu.name], 1)
    yield info
    for name, (meaning, figure) in _OF_A_GPU.items():
        family = GaugeMetricFamily(f"gpuq_gpu_{name}", meaning, labels=["gpu"])
        for gpu in gpus:
            if (value := figure(gpu)) is not None:
                family.add_metric([str(gpu.index)], value)
        yield family


def _of_jobs(counts: Mapping[State, int]) -> Iterator[Metric]:
    jobs = GaugeMetricFamily("gpuq_jobs", "Jobs that run or wait.", labels=["state"])
    for state in State:
        if not state.ended:
            jobs.add_metric([state], counts.get(state, 0))
    yield jobs


def _of_people(totals: Totals) -> Iterator[Metric]:
    people = sorted(((printable(user), use) for user, use in totals.people.items()), key=lambda pair: pair[0])
    for name, (meaning, figure) in _OF_A_PERSON.items():
        family = CounterMetricFamily(f"gpuq_user_{name}", meaning, labels=["user"])
        for user, use in people:
            family.add_metric([user], figure(use))
        yield family
    ended = CounterMetricFamily("gpuq_user_jobs_ended", "Jobs that ran, by how they ended.", labels=["user", "state"])
    waits = HistogramMetricFamily("gpuq_user_wait_seconds", "Time from being queued to starting.", labels=["user"])
    bounds = [*(str(float(bound)) for bound in WAIT_BOUNDS_S), "+Inf"]
    for user, use in people:
        for state in (State.SUCCEEDED, State.FAILED, State.CANCELLED):
            ended.add_metric([user, state], getattr(use, state))
        waits.add_metric([user], list(zip(bounds, accumulate(use.waits), strict=True)), use.waited_s)
    yield from (ended, waits)
