"""Parses the values of sbatch's options, and adds up the resources that they ask of one machine."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpuq.errors import Refused
from gpuq.slurm.options import Directive
from gpuq.units import MAX_SECONDS, parse_size
lazy from gpuq.models.signals import EarlySignal, signal_number

_DEFAULT_WARNING_S = 60
GPU_OPTIONS = ("gpus", "gpus-per-node", "gres", "gpus-per-task", "gpus-per-socket")
RAM_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
TASK_OPTIONS = ("ntasks", "ntasks-per-node", "ntasks-per-gpu")
ALLOCATION_OPTIONS = {*GPU_OPTIONS, *RAM_OPTIONS, *TASK_OPTIONS, "nodes", "cpus-per-task", "cpus-per-gpu"}
_DEPENDENCIES = {"afterok": "after", "afterany": "after_any", "afternotok": "after_failure"}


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
    for item in map(str.strip, text.split(",")):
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


def parse_gpu_memory(item: str) -> int | str | None:
    """MiB, "auto" or "whole" from a resource such as `gpumem:8G`, and None from any other."""
    name, _, size = re.sub("^gres[:/]", "", item).partition(":")
    if name.lower() != "gpumem":
        return None
    if size.lower() in ("auto", "whole"):
        return size.lower()
    return parse_size(size, "--gres=gpumem")


def parse_dependency(text: str) -> tuple[dict[str, list[str]], bool]:
    """The ids to wait for, by the field of the job spec that takes them, and whether it says singleton."""
    needed: dict[str, list[str]] = {}
    items = list(filter(None, text.lower().split(",")))
    for item in (item for item in items if item != "singleton"):
        kind, *ids = (f"afterany:{item}" if item[0].isdecimal() else item).split(":")
        if kind not in _DEPENDENCIES or not ids or not all(re.fullmatch(r"[0-9]+(_[0-9]+)?", each) for each in ids):
            forms = "afterok:ID, afterany:ID, afternotok:ID or singleton"
            raise Refused(f"gpuq cannot wait for {item[:100]!r}: write {forms}.")
        needed.setdefault(_DEPENDENCIES[kind], []).extend(ids)
    return needed, "singleton" in items


def parse_signal(text: str) -> EarlySignal:
    match = re.fullmatch(r"(?:([BR]{1,2}):)?([A-Z0-9]{1,11})(?:@([0-9]{1,5}))?", text.upper())
    if match and (number := signal_number(match[2])) and (before_s := int(match[3] or _DEFAULT_WARNING_S)) < 2**16:
        return EarlySignal(number=number, before_s=before_s, to_shell="B" in (match[1] or ""))
    raise Refused(f"--signal {text!r} is not [B:]SIGNAL[@SECONDS]: write it like B:USR1@120.")


def exported(text: str) -> dict[str, str]:
    """The variables that --export gives a value."""
    return {name: value for name, equals, value in (item.partition("=") for item in text.split(",")) if name and equals}


def fill_pattern(text: str, values: Mapping[str, str]) -> str:
    """The name of a file, from a pattern such as `%x-%4j.out` and each letter's value."""
    return _substitute(text, values, str)


def file_pattern(text: str, name: str, user: str, host: str) -> str:
    """Fills in what is known at submit, and leaves %j, %A, %a and %% to the job's record."""
    known = {"x": name, "u": user, "N": host, "s": "batch", "n": "0", "t": "0"}
    return _substitute(text, known, literal, kept="jJAa")


def _substitute(text: str, values: Mapping[str, str], escape: Callable[[str], str], kept: str = "") -> str:
    if "\\" in text:
        return escape(text.replace("\\", ""))

    def fill(match: re.Match[str]) -> str:
        width, letter = min(int(match[1] or 0), 10), match[2]
        if letter and letter in kept:
            return f"%{width or ''}{letter.replace('J', 'j')}"
        value = "%" if letter == "%" else values.get(letter, match[0])
        return escape(value.zfill(width) if value.isdecimal() and letter not in "xuN" else value)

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
    gpu_memory: int | str | None = None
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
    for directive in (directive for name, directive in directives.items() if name in RAM_OPTIONS):
        times = {"mem": 1, "mem-per-cpu": found.cpus, "mem-per-gpu": gpus}[directive.name]
        with directive.parsing() as text:
            found.ram_mib, found.ram_from = times * parse_ram(text, directive.name) or None, directive
    return found


def _count_gpus(found: Allocation, directives: Mapping[str, Directive]) -> None:
    """On one node, each of these options is a minimum for the same number, so the largest wins."""
    for directive in (directives[name] for name in GPU_OPTIONS if name in directives):
        with directive.parsing() as text:
            if directive.name == "gres":
                kinds, others = parse_gres(text)
                sizes = {item: parse_gpu_memory(item) for item in others}
                found.other_gres = tuple(item for item, size in sizes.items() if not size)
                found.gpu_memory = next(filter(None, reversed(sizes.values())), None)
            else:
                kinds = parse_gpus(text, directive.name)
        total = sum(number for _, number in kinds) * (found.tasks if directive.name == "gpus-per-task" else 1)
        if kinds and (found.gpus is None or total > found.gpus):
            found.gpus, found.gpus_from = total, directive
        found.gpu_types = tuple(dict.fromkeys([*found.gpu_types, *(kind for kind, _ in kinds if kind)]))
