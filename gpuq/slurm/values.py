"""Parses the values of sbatch's options, and adds up the resources that they ask of one machine."""

import math
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass

from gpuq.errors import Refused
from gpuq.models.request import EarlySignal
from gpuq.models.spec import MAX_DEPENDENCIES
from gpuq.slurm.directives import Directive
from gpuq.units import MAX_SECONDS, parse_ids, parse_size

_DEFAULT_WARNING_S = 60
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gres", "gpus-per-task", "gpus-per-socket")
_RAM_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
ALLOCATION_OPTIONS = {
    *_GPU_OPTIONS,
    *_RAM_OPTIONS,
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu"),
}


def parse_count(text: str, option: str, least: int = 1) -> int:
    if not re.fullmatch("-?[0-9]{1,6}", text) or int(text) < least:
        raise Refused(f"--{option} {text!r} is not a whole number from {least} up: write it like 2.")
    return int(text)


def parse_time(text: str) -> int | None:
    """Seconds, rounded up to a minute, or None for no limit. `30` is minutes, and `1:30` is 90 seconds."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not match:
        raise Refused(f"--time {text!r} is not one of Slurm's forms: write minutes, H:MM:SS or D-H:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    if seconds > MAX_SECONDS:
        raise Refused(f"--time {text} is out of range: give at most 3650 days.")
    return 60 * math.ceil(seconds / 60) or None


def parse_ram(text: str, option: str) -> int:
    """MiB, which is also the unit of a bare number. Zero asks for all there is."""
    if re.fullmatch("0+(?:[kmgt]b?)?", text, re.IGNORECASE):
        return 0
    return parse_size(f"{text}M" if text.isdecimal() else text, f"--{option}")


def parse_gpus(text: str, option: str) -> list[tuple[str | None, int]]:
    """From `2` or `a100:2,v100:1`: each type and its count."""
    pairs = (item.rpartition(":") for item in text.split(","))
    return [(kind or None, parse_count(number, option, 0)) for kind, _, number in pairs]


def parse_gres(text: str) -> tuple[list[tuple[str | None, int]], list[str]]:
    """The GPUs, as from `parse_gpus`, and the other resources."""
    gpus: list[tuple[str | None, int]] = []
    others = []
    for item in text.split(","):
        name, _, rest = re.sub("^gres[:/]", "", item).partition(":")
        if name.lower() == "gpu":
            if "=" in rest or rest.startswith("-"):
                raise Refused(f"--gres {item} is not gpu[:TYPE][:COUNT]: write it like gpu:2.")
            counted = ":" in rest or rest.isdecimal()
            gpus += parse_gpus(rest, "gres") if counted else [(rest or None, 1)]
        elif name.lower() in ("shard", "mps"):
            gpus.append((None, 1))  # a part of one card, in a unit that each site chooses
        elif re.match("gpus?(?:[=0-9]|$)", name, re.IGNORECASE):
            raise Refused(f"--gres {item} is not gpu[:TYPE][:COUNT]: write it like gpu:2.")
        elif name.lower() not in ("", "none"):
            others.append(item)
    return gpus, others


def parse_dependency(text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The jobs that must succeed first, and those that must only end."""
    needed: dict[str, list[int]] = {"afterok": [], "afterany": []}
    for item in filter(None, text.lower().split(",")):
        written = f"afterany:{item}" if item.isdecimal() else item
        match = re.fullmatch("(afterok|afterany)((?::0*[1-9][0-9]{0,14})+)", written)
        if not match:
            raise Refused(f"gpuq cannot wait for {item!r}: write afterok:ID or afterany:ID, with gpuq's own ids.")
        needed[match[1]] += parse_ids(match[2][1:].split(":"), MAX_DEPENDENCIES - len(needed[match[1]]))
    return tuple(needed["afterok"]), tuple(needed["afterany"])


def parse_signal(text: str) -> EarlySignal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?(?:SIG)?([A-Z0-9]{1,8})(?:@([0-9]{1,5}))?", text.upper())
    if match:
        number = int(match[2]) if match[2].isdecimal() else signal.Signals.__members__.get(f"SIG{match[2]}", 0)
        before_s = int(match[3] or _DEFAULT_WARNING_S)
        if 0 < number <= signal.SIGRTMAX and before_s < 2**16:
            return EarlySignal(number=number, before_s=before_s, to_shell="B" in (match[1] or ""))
    raise Refused(f"--signal {text!r} is not [B:]SIGNAL[@SECONDS]: write it like B:USR1@120.")


def file_pattern(text: str, name: str, user: str, host: str) -> str:
    """Fills in what is known at submit, and leaves %j, %A, %a and %% to the job's record."""
    if "\\" in text:
        return literal(text.replace("\\", ""))
    known = {"x": name, "u": user, "N": host, "s": "batch"}

    def fill(match: re.Match[str]) -> str:
        width, letter = min(int(match[1] or 0), 10), match[2]
        if letter in ("j", "J", "A", "a"):
            return f"%{width or ''}{letter.replace('J', 'j')}"
        if letter in ("n", "t"):
            return "0".zfill(width)
        return literal("%" if letter == "%" else known.get(letter, match[0]))

    return re.sub("%([0-9]{0,9})(.?)", fill, text)


def literal(path: str) -> str:
    """The pattern that stands for exactly this path."""
    return path.replace("%", "%%")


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
