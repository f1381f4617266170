"""Status and reports of the whole lab."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import suppress
from itertools import islice

from gpuq import protocol
from gpuq.daemon.caller import ANYONE, Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.hosts.exchange import Exchange
from gpuq.daemon.requests import answer_here, look
from gpuq.daemon.views import Viewer
from gpuq.errors import Unavailable
from gpuq.records.accounts import Report
from gpuq.records.base import Record
from gpuq.records.job import UNPOSTED, Job
from gpuq.records.states import State
from gpuq.records.views import Lines, Status

Parts = AsyncGenerator[Record, None]


class Overview:
    def __init__(self, daemon: Daemon, exchange: Exchange) -> None:
        self._daemon, self._book, self._exchange = daemon, daemon.book, exchange
        self._name, self._relay, self._queue = exchange.name, exchange.relay, exchange.queue

    def _shared(self, user: str | None) -> list[Job]:
        unposted = (job for job in self._book.stubs.values() if job.away == UNPOSTED)
        jobs = {job.id: job for job in (*(parcel.job for parcel in self._queue.parcels.values()), *unposted)}
        return [job for job in jobs.values() if user in (None, job.account.name)]

    async def status(self, caller: Caller, request: protocol.Look) -> Parts:
        own, shared = await look.status(self._daemon, caller, request), self._shared(request.user)
        first = list(islice((job for job in shared if not job.sweep), request.waiting))
        gpus, sweeps, notices = list(own.gpus), list(own.sweeps), list(own.notices)
        lines = {line.id: line for line in Viewer(self._daemon, ANYONE).lines(first)}
        counts = Counter(own.counts) + Counter({State.QUEUED: len(shared)})
        if problem := self._exchange.problem:
            notices.append(f"No job can be submitted, and other hosts cannot be seen: {problem}.")
        for host, bulletin in self._exchange.roster.bulletins.items():
            theirs, silence = bulletin.status, self._exchange.roster.silence(host)
            if silence:
                theirs = _as_last_seen(theirs, f"{host} is {silence}")
            gpus += theirs.gpus
            lines |= {line.id: line for line in theirs.jobs if request.user in (None, line.user)}
            sweeps += (sweep for sweep in theirs.sweeps if request.user in (None, sweep.user))
            notices += (f"{host}: {notice}" for notice in theirs.notices)
            for user, numbers in bulletin.counts.items():
                counts.update(numbers if request.user in (None, user) else {})
        jobs = sorted((lines | {line.id: line for line in own.jobs}).values(), key=lambda line: line.id)
        listed = [line for line in jobs if line.state is State.RUNNING]
        listed += [line for line in jobs if line.state.waiting][: request.waiting]
        listed += sorted((line for line in jobs if line.ended_at), key=lambda line: line.ended_at or 0)[::-1][
            : request.ended
        ][::-1]
        sweeps.sort(key=lambda sweep: sweep.ended_at is not None)
        yield own.but(
            gpus=tuple(gpus), jobs=tuple(listed), sweeps=tuple(sweeps), counts=dict(+counts), notices=tuple(notices)
        )

    async def list_waiting(self, caller: Caller, request: protocol.ListWaiting) -> Parts:
        async for part in answer_here(self._daemon, caller, request):
            yield part
        shared = [job for job in self._shared(request.user) if not job.sweep]
        for start in range(0, len(shared), look.PAGE):
            yield Lines(jobs=tuple(Viewer(self._daemon, caller).lines(shared[start : start + look.PAGE])))
        for host in self._exchange.roster.bulletins:
            with suppress(Unavailable):  # status names the host
                for part in await self._relay.ask(host, caller, request, Lines):
                    yield part

    async def report(self, caller: Caller, request: protocol.ReadReport) -> Parts:
        reports = [part async for part in answer_here(self._daemon, caller, request) if isinstance(part, Report)]
        missing = []
        for host in self._exchange.roster.bulletins:
            try:
                reports += await self._relay.ask(host, caller, request, Report)
            except Unavailable:
                missing.append(host)
        yield Report.joined(reports, missing)


def _as_last_seen(status: Status, why: str) -> Status:
    return status.but(
        gpus=tuple(gpu.but(unavailable=why, room_mib=0, util=None) for gpu in status.gpus),
        jobs=tuple(line if line.ended_at else line.but(message=why, util=None) for line in status.jobs),
        notices=("it cannot be reached, and its jobs are shown as they were last seen.",),
    )
