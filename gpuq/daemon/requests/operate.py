"""An administrator's requests."""

from collections.abc import Iterable, Sequence

from gpuq.daemon.caller import Caller
from gpuq.daemon.core import Daemon
from gpuq.daemon.requests.admit import acknowledge
from gpuq.errors import Refused
from gpuq.protocol import Drain, Message, Resume, Retire, Shutdown
from gpuq.store.records import WHOLE_MACHINE
from gpuq.text import count, name_gpus, printable


def _uuids(daemon: Daemon, indices: Sequence[int]) -> list[str]:
    known = {card.index: card.uuid for card in daemon.monitor.attribution.cards if card.uuid}
    if unknown := sorted(set(indices) - known.keys()):
        raise Refused(f"This machine has no {name_gpus(unknown)}: `gpuq status` lists its GPUs.")
    return [known[index] for index in indices]


def _command(name: str, numbers: Iterable[int]) -> str:
    return f"`{' '.join(['gpuq', name, *map(str, numbers)])}`"


async def _store(daemon: Daemon) -> None:
    daemon.state.save()
    await daemon.monitor.follow_drains()
    await acknowledge(daemon)


async def drain(daemon: Daemon, caller: Caller, request: Drain) -> Message:
    caller.must_be_admin("drain GPUs")
    why = f"drained: {printable(request.reason)}" if request.reason else "drained"
    daemon.state.drains |= dict.fromkeys(_uuids(daemon, request.gpus) or [WHOLE_MACHINE], why)
    await _store(daemon)
    running = sum(not request.gpus or bool({*request.gpus} & {*run.job.attempt.gpus}) for run in daemon.attempts.all)
    where = name_gpus(request.gpus) if request.gpus else "this machine"
    way_back = _command("resume", request.gpus)
    return Message(text=f"No job starts on {where} until {way_back}; {count(running, 'job')} still running there.")


async def resume(daemon: Daemon, caller: Caller, request: Resume) -> Message:
    text = _resume_gpus(daemon, caller, request.gpus) if request.gpus else _resume_machine(daemon, caller)
    await _store(daemon)
    return Message(text=text)


def _resume_machine(daemon: Daemon, caller: Caller) -> str:
    """A card's own drain has its own cause, such as a bad fan, which outlasts the machine's."""
    caller.must_be_admin("resume GPUs")
    drains = daemon.state.drains
    own = {card.index: drains[card.uuid] for card in daemon.monitor.attribution.cards if card.uuid in drains}
    cards = f"{name_gpus(own)} ({'; '.join(dict.fromkeys(own.values()))})"
    if drains.pop(WHOLE_MACHINE, None) and own:
        return f"Jobs may start again, but not on {cards} until {_command('resume', own)}."
    drains.clear()
    return "Jobs may start on every GPU again" + (f", including {cards}." if own else ".")


def _resume_gpus(daemon: Daemon, caller: Caller, indices: Sequence[int]) -> str:
    for_a_job = f"if you mean a held job, run {_command('release', indices)}"
    try:
        caller.must_be_admin("resume GPUs")
        uuids = _uuids(daemon, indices)
    except Refused as error:
        raise Refused(f"{str(error).removesuffix('.')}; {for_a_job}.") from None
    drains, where = daemon.state.drains, name_gpus(indices)
    lifted = [drains.pop(uuid) for uuid in uuids if uuid in drains]
    if WHOLE_MACHINE in drains:
        if not lifted:
            raise Refused("The whole machine is drained: run `gpuq resume` with no GPU, then drain the others.")
        return f"Lifted the drain of {where}, but the whole machine stays drained until `gpuq resume`."
    return f"Jobs may start on {where} again." if lifted else f"There is no drain on {where}; {for_a_job}."


async def retire(daemon: Daemon, caller: Caller, request: Retire) -> Message:
    caller.must_be_admin("retire a host")
    if not daemon.exchange:
        raise Refused("This queue serves one machine, so there is no host to retire: see `gpuq drain --help`.")
    await daemon.exchange.retire(request.host)
    return Message(text=f"Retired {request.host}: the jobs that it had count as lost.")


async def shut_down(daemon: Daemon, caller: Caller, request: Shutdown) -> Message:
    caller.must_be_admin("stop the daemon")
    daemon.stop_asked.set()
    running = len(daemon.attempts.by_job)
    waiting = sum(daemon.job_table.counters.totals(None).values()) - running
    left = [f"{count(running, 'job')} will run on"] * bool(running)
    left += [f"{count(waiting, 'job')} will wait for its next start"] * bool(waiting)
    return Message(text="; ".join(["Stopped the daemon", *left]) + ".")
