"""Status and reports of the whole lab."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from gpuq import protocol
from gpuq.cluster.exchange import Exchange
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests import answer_here, queries
from gpuq.daemon.views import Viewer
from gpuq.models.accounting import Report
from gpuq.models.base import Record
from gpuq.models.job import UNPOSTED, Job
from gpuq.models.states import State
from gpuq.models.views import HostView, JobLine, Lines, Status, SweepView

# Within what `top` and the dashboard wait for an answer.
STATUS_PATIENCE_S, REPORT_PATIENCE_S = 1, 4

Parts = AsyncGenerator[Record]


class Overview:
    def __init__(self, daemon: Daemon, exchange: Exchange) -> None:
        self._daemon, self._job_table, self._exchange = daemon, daemon.job_table, exchange
        self._name, self._relay, self._queue = exchange.name, exchange.relay, exchange.queue
        self._roster = exchange.roster

    def _shared(self, user: str | None) -> list[Job]:
        unposted = (job for job in self._job_table.stubs.values() if job.away == UNPOSTED)
        jobs = {
            job.id: job for job in (*(forwarded.job for forwarded in self._queue.forwarded_jobs.values()), *unposted)
        }
        return [job for job in jobs.values() if user in (None, job.account.name)]

    async def status(self, caller: Caller, request: protocol.Look) -> Parts:
        others = await self._others(caller, request)
        own, shared = await queries.status(self._daemon, caller, request), self._shared(request.user)
        first = list(islice((job for job in shared if not job.sweep), request.waiting))
        statuses = [*others.values(), own]
        # A job can be in an old heartbeat and somewhere else by now, so the fresher word replaces it.
        lines = [line for status in others.values() for line in status.jobs if request.user in (None, line.user)]
        lines += [*Viewer(self._daemon, ANYONE).lines(first), *own.jobs]
        sweeps = [sweep for status in statuses for sweep in status.sweeps if request.user in (None, sweep.user)]
        hosts = self._hosts(own, shared, request.user)
        retired = Counter(job.state for job in shared if _origin(job) not in (self._name, *others))
        yield own.but(
            hosts=hosts,
            gpus=tuple(sorted((gpu for status in statuses for gpu in status.gpus), key=lambda gpu: gpu.host or "")),
            jobs=_listed({line.id: line for line in lines}.values(), request),
            sweeps=_listed_sweeps(sweeps, request),
            counts=dict(sum((Counter(host.counts) for host in hosts), retired)),
            notices=(*own.notices, *self._notices(hosts, others)),
        )

    async def _others(self, caller: Caller, request: protocol.Look) -> dict[str, Status]:
        # A heartbeat lists only a few ended jobs.
        wants_all = request.ended == protocol.MAX_LISTED
        asked = await self._relay.ask_all(caller, request, Status, STATUS_PATIENCE_S) if wants_all else {}
        return {
            host: asked[host][0] if host in asked else _as_last_seen(heartbeat.status, host, self._roster.silence(host))
            for host, heartbeat in self._roster.heartbeats.items()
        }

    def _hosts(self, own: Status, shared: Sequence[Job], user: str | None) -> tuple[HostView, ...]:
        posted = Counter(map(_origin, shared))

        def with_posted(host: str, counts: Iterable[Mapping[State, int]]) -> dict[State, int]:
            return dict(+sum(map(Counter, counts), Counter({State.QUEUED: posted[host]})))

        hosts = [HostView(name=self._name, here=True, counts=with_posted(self._name, [own.counts]))]
        for host, heartbeat in self._roster.heartbeats.items():
            counts = with_posted(host, (each for name, each in heartbeat.counts.items() if user in (None, name)))
            hosts.append(HostView(name=host, silence=self._roster.silence(host), counts=counts))
        hosts += (HostView(name=host, silence="of another gpuq version") for host in self._roster.unreadable)
        return tuple(sorted(hosts, key=lambda host: host.name))

    def _notices(self, hosts: Sequence[HostView], others: Mapping[str, Status]) -> Iterator[str]:
        if problem := self._exchange.problem:
            yield f"No job can be submitted, and other hosts are shown as last seen: {problem}."
            return
        if silent := [host.name for host in hosts if host.silence and host.name in others]:
            yield f"No word from {', '.join(silent)}: jobs there are shown as last seen, and start nowhere else."
        if unreadable := self._roster.unreadable:
            yield f"Another version of gpuq runs on {', '.join(unreadable)}: upgrade every host to the same."
        yield from (f"{host}: {notice}" for host, status in others.items() for notice in status.notices)

    async def list_waiting(self, caller: Caller, request: protocol.ListWaiting) -> Parts:
        async for part in answer_here(self._daemon, caller, request):
            yield part
        shared = [job for job in self._shared(request.user) if not job.sweep]
        for start in range(0, len(shared), queries.PAGE):
            yield Lines(jobs=tuple(Viewer(self._daemon, ANYONE).lines(shared[start : start + queries.PAGE])))
        for pages in (await self._relay.ask_all(caller, request, Lines)).values():  # status names the missing
            for page in pages:
                yield page

    async def report(self, caller: Caller, request: protocol.ReadReport) -> Parts:
        reports = [part async for part in answer_here(self._daemon, caller, request) if isinstance(part, Report)]
        answers = await self._relay.ask_all(caller, request, Report, REPORT_PATIENCE_S)
        reports += (report for parts in answers.values() for report in parts)
        yield Report.joined(reports, sorted({*self._roster.heartbeats, *self._roster.unreadable} - answers.keys()))


def _origin(job: Job) -> str | None:
    return job.route.origin if job.route else None


def _listed(lines: Iterable[JobLine], request: protocol.Look) -> tuple[JobLine, ...]:
    jobs = sorted(lines, key=lambda line: line.id)
    running = [line for line in jobs if line.state is State.RUNNING]
    waiting = [line for line in jobs if line.state.waiting]
    latest_first = sorted((line for line in jobs if line.ended_at), key=lambda line: -(line.ended_at or 0))
    return (*running, *waiting[: request.waiting], *reversed(latest_first[: request.ended]))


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
            gpu.but(unavailable=why, room_mib=0, util=None, temperature_c=None, power_w=None) for gpu in status.gpus
        ),
        jobs=tuple(line if line.ended_at else line.but(message=why, util=None) for line in status.jobs),
        notices=(),
    )
