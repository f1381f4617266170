"""Adds up what a script's directives ask of one machine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gpuq.slurm.directives import Directive
from gpuq.slurm.values import parse_count, parse_gpus, parse_gres, parse_ram

_GPU_OPTIONS = ("gpus", "gpus-per-node", "gres", "gpus-per-task", "gpus-per-socket")
_RAM_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
OPTIONS = {
    *_GPU_OPTIONS,
    *_RAM_OPTIONS,
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu"),
}


@dataclass
class Allocation:
    tasks: int = 1
    gpus: int | None = None  # None if the script names none
    gpu_types: tuple[str, ...] = ()
    other_gres: tuple[str, ...] = ()
    cpus_per_task: int | None = None
    cpus: int = 1
    ram_mib: int | None = None
    gpus_from: Directive | None = None
    ram_from: Directive | None = None


def allocate(directives: Mapping[str, Directive], gpus_instead: int | None = None) -> Allocation:
    """`gpus_instead` overrides the script's number of GPUs, also when per-GPU options are multiplied out."""

    def count(name: str) -> int | None:
        if name not in directives:
            return None
        with directives[name].parsing() as text:
            # A range of nodes starts with the fewest that will do.
            return parse_count(text.partition("-")[0] if name == "nodes" else text, name)

    if (nodes := count("nodes") or 1) > 1:
        raise directives["nodes"].refusal(f"It asks for {nodes} nodes, and a job runs on one: write --nodes=1.")
    tasks, tasks_per_gpu = count("ntasks") or count("ntasks-per-node"), count("ntasks-per-gpu")
    found = Allocation(tasks=tasks or 1, cpus_per_task=count("cpus-per-task"))
    _count_gpus(found, directives)
    if tasks_per_gpu and tasks and found.gpus is None:
        found.gpus, found.gpus_from = math.ceil(tasks / tasks_per_gpu), directives["ntasks-per-gpu"]
    elif tasks_per_gpu and not tasks:
        found.tasks = tasks_per_gpu * (found.gpus or 1)
    gpus = (found.gpus or 0) if gpus_instead is None else gpus_instead
    found.cpus = (count("cpus-per-gpu") or 0) * gpus or found.tasks * (found.cpus_per_task or 1)
    # sbatch refuses two of these together. Here the later one wins.
    for directive in (directive for name, directive in directives.items() if name in _RAM_OPTIONS):
        times = {"mem": 1, "mem-per-cpu": found.cpus, "mem-per-gpu": gpus}[directive.name]
        with directive.parsing() as text:
            found.ram_mib, found.ram_from = times * parse_ram(text, directive.name) or None, directive
    return found


def _count_gpus(found: Allocation, directives: Mapping[str, Directive]) -> None:
    """On one node, each of these options is a minimum for the same number, so the largest wins."""
    for directive in (directives[name] for name in _GPU_OPTIONS if name in directives):
        with directive.parsing() as text:
            if directive.name == "gres":
                kinds, others = parse_gres(text)
                found.other_gres = tuple(others)
            else:
                kinds = parse_gpus(text, directive.name)
        total = sum(number for _, number in kinds) * (found.tasks if directive.name == "gpus-per-task" else 1)
        if kinds and (found.gpus is None or total > found.gpus):
            found.gpus, found.gpus_from = total, directive
        found.gpu_types = tuple(dict.fromkeys([*found.gpu_types, *(kind for kind, _ in kinds if kind)]))
