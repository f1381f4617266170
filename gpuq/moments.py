"""Points in time, as people type and read them. They are in the time zone of the process that runs this."""

import re
import time
from contextlib import suppress
lazy from datetime import datetime, timedelta

from gpuq.errors import Refused
from gpuq.units import MAX_SECONDS, parse_duration

# So that the present minute, typed a little late, is not in the past.
LATE_S = 60

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY = "|".join(("today", "tomorrow", *_WEEKDAYS, *(day[:3] for day in _WEEKDAYS), "[0-9]{4}-[0-9]{2}-[0-9]{2}"))
_CLOCK = "([0-9]{1,2})(?::([0-5][0-9])(?::([0-5][0-9]))?)? ?([ap]m)?"
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}  # Slurm's


def parse_moment(text: str, option: str = "--begin", now: float | None = None, past_ok: bool = False) -> float:
    """Seconds since the epoch, from `2h`, `now+1hour`, `18:00`, `tomorrow 9:00`, `friday` or `2027-03-01T08:00`."""
    now, word = time.time() if now is None else now, " ".join(text.lower().split())
    moment = None
    with suppress(ValueError, OverflowError):
        moment = _after_delay(word, now) or _on_the_calendar(word, now)
    if moment is None:
        forms = "2h, 18:00, 'tomorrow 9:00' or 2027-03-01T08:00"
        raise Refused(f"{option} {text[:100]!r} is not a time or a delay: write it like {forms}.")
    if moment < now - LATE_S and not past_ok:
        raise Refused(f"{option} {word} is in the past: give a later time, or write now.")
    if moment > now + MAX_SECONDS:
        raise Refused(f"{option} {word} is out of range: give a time within ten years.")
    return max(moment, now)


def parse_end(text: str, option: str, begins_at: float) -> float:
    """A time of day or a weekday is the next after the beginning, and a bare delay counts from there."""
    from_now = re.match(r"\s*(today|tomorrow|now|in |[0-9]{4}-)", text.lower())
    return parse_moment(text, option, None if from_now else begins_at)


def format_moment(moment: float) -> str:
    return time.strftime("%a %Y-%m-%d %H:%M", time.localtime(moment))


def format_period(begins_at: float, ends_at: float) -> str:
    begin, end = format_moment(begins_at), format_moment(ends_at)
    return f"{begin} to {end.removeprefix(begin[: -len('00:00')])}"


def _after_delay(word: str, now: float) -> float | None:
    if word == "now":
        return now
    if seconds := re.fullmatch(r"now ?\+ ?([0-9]{1,12})", word):  # as in Slurm
        return now + int(seconds[1])
    if ":" not in word:  # 18:00:00 is a time of day
        with suppress(Refused):
            return now + parse_duration(re.sub(r"^((now ?)?\+|in )", "", word))
    return None


def _on_the_calendar(word: str, now: float) -> float | None:
    if re.match("[0-9]{4}-[0-9]{2}-[0-9]{2}", word):
        with suppress(ValueError):
            return datetime.fromisoformat(word.upper()).timestamp()
    match = re.fullmatch(rf"(?:({_DAY})(?: at | |$))?(.*)", word)
    if not match or not word or not (clock := _time_of_day(match[2] or "midnight")):
        return None
    day, present = match[1], datetime.fromtimestamp(now)
    moment = datetime.fromisoformat(day) if day and day[0].isdecimal() else present
    moment = moment.replace(hour=clock[0], minute=clock[1], second=clock[2], microsecond=0)
    # Days are added to the local date, since one that changes to or from summer time has not 24 hours.
    is_past = moment.timestamp() < now - LATE_S
    if day == "tomorrow" or (not day and is_past):
        moment += timedelta(days=1)
    elif day and day[:3] in (names := [name[:3] for name in _WEEKDAYS]):
        moment += timedelta(days=(names.index(day[:3]) - present.weekday()) % 7 or 7 * is_past)
    return moment.timestamp()


def _time_of_day(word: str) -> tuple[int, int, int] | None:
    if word in _NAMED_HOURS:
        return _NAMED_HOURS[word], 0, 0
    # A bare number could be an hour or a delay.
    if not (match := re.fullmatch(_CLOCK, word)) or not (match[2] or match[4]):
        return None
    hour = int(match[1])
    if match[4]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + 12 * (match[4] == "pm")
    return hour, int(match[2] or 0), int(match[3] or 0)
