"""Moments and durations, as Slurm reads and writes them."""

import re
import time
from contextlib import suppress
from datetime import datetime

from gpuq.errors import Refused

_UNITS_S = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_CLOCK_WORDS = {"midnight": "00:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_CLOCK = r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))? ?([ap]m)?"
_DAY = r"([0-9]{4})-([0-9]{1,2})-([0-9]{1,2})|([0-9]{2})[/.]?([0-9]{2})(?:[/.]?([0-9]{2}))?|today"


def parse_past_moment(text: str, option: str, now: float) -> float:
    """For sacct, where a time with no day is today's. gpuq/moments.py reads times to come."""
    word = text.strip().lower()
    if match := re.fullmatch("now(?:([-+][0-9]{1,9}) ?([a-z]*))?", word):
        for unit, seconds in _UNITS_S.items():
            if unit.startswith(match[2] or ""):
                return now + int(match[1] or 0) * seconds
    elif word and (match := re.fullmatch(f"(?:{_DAY})?[-t ]?(?:{_CLOCK})?", _CLOCK_WORDS.get(word, word))):
        with suppress(ValueError, OverflowError):
            return _on_the_calendar(match, datetime.fromtimestamp(now)).timestamp()
    raise Refused(f"--{option} {text!r} is not a time: write it like 18:00, 2027-01-31T09:00 or now-2days.")


def _on_the_calendar(match: re.Match[str], now: datetime) -> datetime:
    year, month, day, short_month, short_day, short_year, hour, minute, second = (
        int(digits) if digits else None for digits in match.groups()[:9]
    )
    if half := match[10]:
        hour = (hour or 0) % 12 + 12 * (half == "pm")
    date = now.year, now.month, now.day
    if year is not None:
        date = year, month or 0, day or 0
    elif short_month is not None:
        date = now.year if short_year is None else 2000 + short_year, short_month, short_day or 0
    return datetime(*date, hour or 0, minute or 0, second or 0)


def format_moment(at: float | None, missing: str = "Unknown") -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(at)) if at else missing


def format_span(seconds: float | None, *, short: bool = False) -> str:
    """[D-]HH:MM:SS. `short` is squeue's form, which leaves out leading zeros."""
    if seconds is None:
        return "UNLIMITED"
    minutes, second = divmod(max(0, int(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}-{hour:02}:{minute:02}:{second:02}"
    if not short:
        return f"{hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"
