"""An administrator's requests."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpuq.daemon.attempts import Attempts
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.monitor import Monitor
from gpuq.daemon.state import DaemonState
from gpuq.errors import Refused
from gpuq.protocol import Drain, Message, Resume, Retire, Shutdown
from gpuq.store.records import WHOLE_MACHINE
from gpuq.text import count, name_gpus, printable


@dataclass
class Operations:
    state: DaemonState
    job_table: JobTable
    attempts: Attempts
    monitor: Monitor
    cluster: Cluster
    stop_asked: asyncio.Event

    def _uuids(self, indices: Sequence[int]) -> list[str]:
        known = {card.index: card.uuid for card in self.monitor.attribution.cards if card.uuid}
        if unknown := sorted(set(indices) - known.keys()):
            raise Refused(f"This machine has no {name_gpus(unknown)}: `gpuq status` lists its GPUs.")
        return [known[index] for index in indices]

    async def _store(self) -> None:
        self.state.save()
        await self.monitor.follow_drains()
        await self.job_table.flush()

    async def drain(self, caller: Caller, request: Drain) -> Message:
        caller.must_be_admin("drain GPUs")
        why = f"drained: {printable(request.reason)}" if request.reason else "drained"
        self.state.drains |= dict.fromkeys(self._uuids(request.gpus) or [WHOLE_MACHINE], why)
        await self._store()
        running = sum(not request.gpus or bool({*request.gpus} & {*run.job.attempt.gpus}) for run in self.attempts.all)
        where = name_gpus(request.gpus) if request.gpus else "this machine"
        way_back = _command("resume", request.gpus)
        return Message(text=f"No job starts on {where} until {way_back}; {count(running, 'job')} still running there.")

    async def resume(self, caller: Caller, request: Resume) -> Message:
        text = self._resume_gpus(caller, request.gpus) if request.gpus else self._resume_machine(caller)
        await self._store()
        return Message(text=text)

    def _resume_machine(self, caller: Caller) -> str:
        """Lifts the machine's drain first. A card's own drain stays, as it may have another cause, like a bad fan."""
        caller.must_be_admin("resume GPUs")
        drains = self.state.drains
        own = {card.index: drains[card.uuid] for card in self.monitor.attribution.cards if card.uuid in drains}
        cards = f"{name_gpus(own)} ({'; '.join(dict.fromkeys(own.values()))})"
        if drains.pop(WHOLE_MACHINE, None) and own:
            return f"Jobs may start again, but not on {cards} until {_command('resume', own)}."
        drains.clear()
        return "Jobs may start on every GPU again" + (f", including {cards}." if own else ".")

    def _resume_gpus(self, caller: Caller, indices: Sequence[int]) -> str:
        for_a_job = f"if you mean a held or paused job, run {_command('release', indices)}"
        try:
            caller.must_be_admin("resume GPUs")
            uuids = self._uuids(indices)
        except Refused as error:
            raise Refused(f"{str(error).removesuffix('.')}; {for_a_job}.") from None
        drains, where = self.state.drains, name_gpus(indices)
        lifted = [drains.pop(uuid) for uuid in uuids if uuid in drains]
        if WHOLE_MACHINE in drains:
            if not lifted:
                raise Refused("The whole machine is drained: run `gpuq resume` with no GPU, then drain the others.")
            return f"Lifted the drain of {where}, but the whole machine stays drained until `gpuq resume`."
        return f"Jobs may start on {where} again." if lifted else f"There is no drain on {where}; {for_a_job}."

    async def retire(self, caller: Caller, request: Retire) -> Message:
        caller.must_be_admin("retire a host")
        await self.cluster.retire(request.host)
        return Message(text=f"Retired {request.host}: the jobs that it had count as lost.")

    async def shut_down(self, caller: Caller, request: Shutdown) -> Message:
        caller.must_be_admin("stop the daemon")
        self.stop_asked.set()
        running = len(self.attempts.by_job)
        waiting = sum(self.job_table.counters.totals(None).values()) - running
        left = [f"{count(running, 'job')} will run on"] * bool(running)
        left += [f"{count(waiting, 'job')} will wait for its next start"] * bool(waiting)
        return Message(text="; ".join(["Stopped the daemon", *left]) + ".")


def _command(name: str, numbers: Iterable[int]) -> str:
    return f"`{' '.join(['gpuq', name, *map(str, numbers)])}`"
