"""Status and reports that combine every host's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, islice

from gpuq import protocol
from gpuq.cluster.membership import Link
from gpuq.cluster.relay import Relay
from gpuq.cluster.shared_queue import SharedQueue
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.cluster import Parts, ThisHost
from gpuq.daemon.requests.status import PAGE
from gpuq.models.accounting import Report
from gpuq.models.job import Job
from gpuq.models.states import State
from gpuq.models.views import HostView, JobLine, Lines, Status, SweepView, line_order

# Both are shorter than the time that `top` and the dashboard wait for an answer.
STATUS_TIMEOUT_S, REPORT_TIMEOUT_S = 1, 4


@dataclass
class Overview:
    here: ThisHost
    link: Link
    relay: Relay
    queue: SharedQueue

    async def status(self, caller: Caller, request: protocol.Look) -> Parts:
        others = await self._others(caller, request)
        own, shared = await self.here.ask(caller, request, Status), self.queue.waiting_jobs(request.user)
        first = list(islice((job for job in shared if not job.sweep), request.waiting))
        statuses = [*others.values(), own]
        # A job can be in an old heartbeat and somewhere else by now, so later lines replace earlier ones.
        lines = [line for status in others.values() for line in status.jobs if request.user in (None, line.user)]
        lines += [*self.here.viewer(ANYONE).lines(first), *own.jobs]
        sweeps = [sweep for status in statuses for sweep in status.sweeps if request.user in (None, sweep.user)]
        bookings = [booking for status in statuses for booking in status.bookings if booking.ends_at > own.now]
        hosts = self._hosts(own, shared, request.user)
        retired = Counter(job.state for job in shared if _origin(job) not in (self.link.name, *others))
        yield own.but(
            hosts=hosts,
            gpus=tuple(sorted((gpu for status in statuses for gpu in status.gpus), key=lambda gpu: gpu.host or "")),
            jobs=_listed({line.id: line for line in lines}.values(), request),
            sweeps=_listed_sweeps(sweeps, request),
            counts=dict(sum((Counter(host.counts) for host in hosts), retired)),
            bookings=tuple(sorted(bookings, key=lambda booking: booking.begins_at)),
            notices=(*own.notices, *self._notices(hosts, others)),
        )

    async def _others(self, caller: Caller, request: protocol.Look) -> dict[str, Status]:
        # A heartbeat lists only a few ended jobs.
        wants_all = request.ended == protocol.MAX_LISTED
        asked = await self.relay.ask_all(caller, request, Status, STATUS_TIMEOUT_S) if wants_all else {}
        return {
            host: asked[host][0]
            if host in asked
            else _as_last_seen(heartbeat.status, host, self.link.roster.silence(host))
            for host, heartbeat in self.link.roster.heartbeats.items()
        }

    def _hosts(self, own: Status, shared: Sequence[Job], user: str | None) -> tuple[HostView, ...]:
        posted = Counter(map(_origin, shared))

        def with_posted(host: str, counts: Iterable[Mapping[State, int]]) -> dict[State, int]:
            return dict(+sum(map(Counter, counts), Counter({State.QUEUED: posted[host]})))

        hosts = [HostView(name=self.link.name, here=True, counts=with_posted(self.link.name, [own.counts]))]
        for host, heartbeat in self.link.roster.heartbeats.items():
            counts = with_posted(host, (each for name, each in heartbeat.counts.items() if user in (None, name)))
            hosts.append(HostView(name=host, silence=self.link.roster.silence(host), counts=counts))
        hosts += (HostView(name=host, silence="of another gpuq version") for host in self.link.roster.unreadable)
        return tuple(sorted(hosts, key=lambda host: host.name))

    def _notices(self, hosts: Sequence[HostView], others: Mapping[str, Status]) -> Iterator[str]:
        if problem := self.link.problem:
            yield f"No job can be submitted, and other hosts are shown as last seen: {problem}."
            return
        if silent := [host.name for host in hosts if host.silence and host.name in others]:
            yield f"No word from {', '.join(silent)}: jobs there are shown as last seen, and start nowhere else."
        if unreadable := self.link.roster.unreadable:
            yield f"Another version of gpuq runs on {', '.join(unreadable)}: upgrade every host to the same."
        yield from (f"{host}: {notice}" for host, status in others.items() for notice in status.notices)

    async def list_waiting(self, caller: Caller, request: protocol.ListWaiting) -> Parts:
        async for part in self.here.answer(caller, request):
            yield part
        shared = [job for job in self.queue.waiting_jobs(request.user) if not job.sweep]
        for batch in batched(shared, PAGE, strict=False):
            yield Lines(jobs=tuple(self.here.viewer(ANYONE).lines(batch)))
        for pages in (await self.relay.ask_all(caller, request, Lines)).values():  # status names silent hosts
            for page in pages:
                yield page

    async def report(self, caller: Caller, request: protocol.ReadReport) -> Parts:
        reports = [await self.here.ask(caller, request, Report)]
        answers = await self.relay.ask_all(caller, request, Report, REPORT_TIMEOUT_S)
        reports += (report for parts in answers.values() for report in parts)
        yield Report.joined(
            reports, sorted({*self.link.roster.heartbeats, *self.link.roster.unreadable} - answers.keys())
        )


def _origin(job: Job) -> str | None:
    return job.route.origin if job.route else None


def _listed(lines: Iterable[JobLine], request: protocol.Look) -> tuple[JobLine, ...]:
    jobs = sorted(lines, key=lambda line: line.id)
    running = [line for line in jobs if line.state is State.RUNNING]
    waiting = sorted((line for line in jobs if line.state.waiting), key=line_order)
    firsts = {line.user: line.id for line in reversed(waiting)} if request.everyone else {}
    waiting = [line for rank, line in enumerate(waiting) if rank < request.waiting or firsts.get(line.user) == line.id]
    latest_first = sorted((line for line in jobs if line.ended_at), key=lambda line: -(line.ended_at or 0))
    return (*running, *waiting, *reversed(latest_first[: request.ended]))


def _listed_sweeps(sweeps: Sequence[SweepView], request: protocol.Look) -> tuple[SweepView, ...]:
    unended = sorted((sweep for sweep in sweeps if not sweep.ended_at), key=lambda sweep: sweep.id)
    latest_first = sorted((sweep for sweep in sweeps if sweep.ended_at), key=lambda sweep: -(sweep.ended_at or 0))
    return (*unended, *latest_first[: request.ended])


def _as_last_seen(status: Status, host: str, silence: str | None) -> Status:
    if not silence:
        return status
    why = f"{host} is {silence}"
    return status.but(
        gpus=tuple(
            gpu.but(unavailable=why, room_mib=None, util=None, temperature_c=None, power_w=None) for gpu in status.gpus
        ),
        jobs=tuple(line if line.ended_at else line.but(message=why, util=None) for line in status.jobs),
        notices=(),
    )
