"""Lists the machines, which make up one partition. `gpuq status` says more."""

import os
import time
from typing import NamedTuple

from gpuq.client.connection import ask
from gpuq.models.states import State
from gpuq.models.views import GpuView, Status
from gpuq.protocol import Look
from gpuq.slurm.columns import Field, by_letters, by_names, lines
from gpuq.slurm.options import CommandLine, Dialect, names, pairs
from gpuq.slurm.site import PARTITION, node_name
from gpuq.units import MIB

_DIALECT = Dialect(
    "sinfo",
    valued=names("clusters Format format nodes partition"),
    flags=names("all exact local long Node noheader summarize"),
    short=pairs("a=all e=exact h=noheader l=long M=clusters N=Node n=nodes O=Format o=format p=partition s=summarize"),
)
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}


class Node(NamedTuple):
    name: str
    gpus: list[GpuView]
    busy: bool
    here: bool
    silence: str | None

    @property
    def state(self) -> str:
        if self.silence:
            return "down"
        if self.gpus and all(gpu.unavailable for gpu in self.gpus):
            return "draining" if self.busy else "drained"
        if not self.busy:
            return "idle"
        return "allocated" if self.gpus and not any(gpu.room_mib for gpu in self.gpus) else "mixed"

    @property
    def reason(self) -> str:
        return self.silence or next((gpu.unavailable for gpu in self.gpus if gpu.unavailable), "none")

    @property
    def gres(self) -> str:
        return f"gpu:{len(self.gpus)}" if self.gpus else "(null)"

    @property
    def gres_used(self) -> str:
        return f"gpu:{sum(bool(gpu.jobs) for gpu in self.gpus)}"

    @property
    def cpus(self) -> int | str:
        return os.cpu_count() or "N/A" if self.here else "N/A"

    @property
    def ram_mib(self) -> int | str:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB if self.here else "N/A"


def find_nodes() -> list[Node]:
    status = ask(Look(waiting=0, ended=0), Status)
    if not status.hosts:
        return [Node(node_name(), list(status.gpus), bool(status.counts.get(State.RUNNING)), True, None)]
    return [
        Node(host.name, status.gpus_of(host), bool(host.counts.get(State.RUNNING)), host.here, host.silence)
        for host in status.hosts
    ]


def _counts(node: Node) -> str:
    idle = node.state == "idle"
    return f"{node.busy:d}/{idle:d}/{not (node.busy or idle):d}/1"


_FIELDS: dict[str, Field[Node]] = {
    "P partition": Field("PARTITION", lambda _: f"{PARTITION}*"),
    "R partitionname": Field("PARTITION", lambda _: PARTITION),
    "a available": Field("AVAIL", lambda _: "up"),
    "l time": Field("TIMELIMIT", lambda _: "infinite"),
    "D nodes": Field("NODES", lambda _: 1),
    "F nodeaiot": Field("NODES(A/I/O/T)", _counts),
    "t statecompact": Field("STATE", lambda node: _SHORT_STATES.get(node.state, node.state)),
    "T statelong": Field("STATE", lambda node: node.state),
    "E reason": Field("REASON", lambda node: node.reason),
    "N nodelist": Field("NODELIST", lambda node: node.name),
    "n nodehost": Field("HOSTNAMES", lambda node: node.name),
    "G gres": Field("GRES", lambda node: node.gres),
    "gresused": Field("GRES_USED", lambda node: node.gres_used),
    "f features": Field("AVAIL_FEATURES", lambda node: ",".join({gpu.name: None for gpu in node.gpus}) or "(null)"),
    "c cpus": Field("CPUS", lambda node: node.cpus),
    "m memory": Field("MEMORY", lambda node: node.ram_mib),
}


def sinfo(arguments: list[str]) -> None:
    line = CommandLine(arguments, _DIALECT)
    line.refuse_operands()
    wanted = line.words("nodes")
    nodes = [node for node in find_nodes() if not wanted or node.name in wanted]
    state = "%.11T" if "long" in line else "%.6t"
    if "Node" in line:
        default = (
            f"%{max(map(len, ['NODELIST', *(node.name for node in nodes)])) + 1}N %.6D %.9P {state.replace('.', '')}"
        )
    else:
        default = "%9P %.5a %.10l %.16F %N" if "summarize" in line else f"%9P %.5a %.10l %.6D {state} %N"
    if "Format" in line:
        columns = by_names(line.value("Format"), _FIELDS)
    else:
        columns = by_letters(line.value("format", default), _FIELDS)
    if "long" in line and "noheader" not in line:
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    # A format that names no machine gives the partition one line.
    for text in dict.fromkeys(lines(columns, nodes, "noheader" not in line)):
        print(text)
