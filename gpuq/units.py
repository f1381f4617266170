"""Sizes, durations, numbers and job ids, as people type and read them."""

import math
import re
from collections.abc import Iterable

from gpuq.errors import Refused
from gpuq.text import split_lists

MIB = 1024 * 1024
MAX_MIB = 64 * 1024 * 1024
MAX_SECONDS = 3650 * 86400
MAX_IDS = 100_000

_ID = "0*([1-9][0-9]{0,14})"
_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_MIB_IN = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024 * 1024}
_SECONDS_IN = {
    spelling: seconds
    for spellings, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 7 * 86400,
    }.items()
    for spelling in spellings.split()
}


def parse_size(text: str, option: str = "--mem") -> int:
    """MiB, rounded up. Every unit is binary, as in nvidia-smi: 8G, 8GB and 8GiB are the same."""
    word = text.strip().lower()
    if re.fullmatch(_NUMBER, word):
        # No job fits in under 100M, so megabytes are suggested only for larger numbers, or for a setting.
        or_less = "" if option.startswith("--") and float(word) < 100 else f" or {word}M for megabytes"
        raise Refused(f"{option} {word} has no unit: write {word}G for gigabytes{or_less}.")
    match = re.fullmatch(rf"{_NUMBER}\s*([kmgt])(?:i?b|i)?", word)
    if not match:
        raise Refused(f"{option} {text!r} is not a size: write it like 8G, 7.5G or 512M.")
    mib = math.ceil(float(match[1]) * _MIB_IN[match[2]])
    if not 0 < mib <= MAX_MIB:
        raise Refused(f"{option} {word} is out of range: give a size above zero and at most 64T.")
    return mib


def parse_duration(text: str, option: str = "--time") -> float:
    """Seconds, from `90s`, `1.5h`, `1h30m`, `HH:MM:SS` or `D-HH:MM:SS`."""
    word = text.strip().lower()
    if re.fullmatch(_NUMBER, word):
        raise Refused(
            f"{option} {word} has no unit: write {word}s for seconds, {word}m for minutes or {word}h for hours."
        )
    if match := re.fullmatch(r"([0-9]{1,9}):([0-9]{2})", word):
        first, second = int(match[1]), int(match[2])
        raise Refused(f"{option} {word} is ambiguous: write {first}h{second}m or {first}m{second}s.")
    if match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-9]{1,2}):([0-9]{1,2})", word):
        parts = list(zip(match.groups("0"), "dhms", strict=True))
    elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*){{1,5}}", word):
        parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", word)
    else:
        parts = []
    if not parts or any(unit not in _SECONDS_IN for _, unit in parts):
        raise Refused(f"{option} {text!r} is not a time: write it like 90s, 45m, 2h, 1h30m or 3d.")
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    if not 0 < seconds <= MAX_SECONDS:
        raise Refused(f"{option} {word} is out of range: give a time above zero and at most 3650d.")
    return seconds


def parse_integer(text: str, option: str) -> int:
    if not re.fullmatch("[-+]?[0-9]{1,18}", text.strip()):
        raise Refused(f"{option} is not valid: write a whole number such as 2, in place of {text!r}.")
    return int(text)


def parse_numbers(text: str, option: str) -> tuple[int, ...]:
    """From `2,3` or `2 3`, without repeats."""
    words = split_lists([text])
    if bad := [word for word in words if not re.fullmatch("[0-9]{1,15}", word)]:
        raise Refused(f"{option} {bad[0]!r} is not a number: write it like 2, or 2,3 for several.")
    return tuple(dict.fromkeys(map(int, words)))


def parse_id(text: str) -> int:
    word = text.strip()
    if match := re.fullmatch(_ID, word):
        return int(match[1])
    if match := re.fullmatch(rf"{_ID}_[\[0-9].*", word):
        raise Refused(f"{word} is Slurm's name for a job of an array: `gpuq show {match[1]}` lists their ids here.")
    if re.fullmatch(rf"{_ID}[-,]{_ID}[-,0-9]*", word):
        raise Refused(f"{word} names several jobs, and this command takes one: run it for each.")
    raise Refused(f"{word[:100]!r} is not an id: give a job's number, which `gpuq status` lists.")


def parse_ids(texts: Iterable[str], most: int = MAX_IDS) -> tuple[int, ...]:
    """From `3 5`, `3,5` and `3-5`."""
    ids: list[int] = []
    for word in split_lists(texts):
        if span := re.fullmatch(f"{_ID}-{_ID}", word):
            if not (numbers := range(int(span[1]), int(span[2]) + 1)):
                raise Refused(f"{word} does not count upward: put the smaller id first.")
            ids += numbers[: most + 1]
        else:
            ids.append(parse_id(word))
        if len(ids) > most:
            raise Refused(f"One command takes at most {most:,} ids: give them in parts, or give a sweep's id.")
    return tuple(dict.fromkeys(ids))


def format_size(mib: float) -> str:
    """A size that `--mem` accepts, to the nearest tenth of a GiB."""
    if mib < 1000:
        return f"{mib:.0f}M"
    return f"{mib / 1024:.1f}".removesuffix(".0") + "G"


def format_room(mib: float) -> str:
    """Rounded down, so that asking for the printed figure fits."""
    return format_size(max(0, mib) if mib < 1000 else math.floor(mib / 102.4) * 102.4)


def format_duration(seconds: float) -> str:
    """The two largest units, in a form that `--time` accepts."""
    minutes, second = divmod(round(max(0, seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour}h" if hour else f"{days}d"
    if hours:
        return f"{hours}h{minute:02}m" if minute else f"{hours}h"
    if minutes:
        return f"{minutes}m{second:02}s" if second else f"{minutes}m"
    return f"{second}s"
