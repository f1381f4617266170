"""The values of sbatch's options, whose spelling differs from gpuq's."""

import math
import re
import signal

from gpuq.errors import Refused
from gpuq.models.request import EarlySignal
from gpuq.units import MAX_SECONDS, parse_size

_DEFAULT_WARNING_S = 60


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
        match = re.fullmatch("(afterok|afterany)((?::[0-9]{1,15})+)", f"afterany:{item}" if item.isdecimal() else item)
        if not match:
            raise Refused(f"gpuq cannot wait for {item!r}: write afterok:ID or afterany:ID, with gpuq's own ids.")
        needed[match[1]] += map(int, match[2][1:].split(":"))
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
