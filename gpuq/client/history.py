"""The filters of `gpuq history` and `gpuq.history`, as people write them."""

import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
lazy from datetime import date, datetime, timedelta

from gpuq.client.naming import ENDED, LONGEST_NAME, resolve_id
from gpuq.errors import Refused
from gpuq.models.search import MAX_ALTERNATIVES, Criteria
from gpuq.models.states import Reason, State
from gpuq.text import split_lists
from gpuq.units import parse_duration

_GROUPS = {"waiting": tuple(state for state in State if state.waiting), "ended": ENDED}
_STATES = {str(state): (state,) for state in State} | _GROUPS
_SYNONYMS = {"canceled": "cancelled", "pending": "waiting", "completed": "succeeded", "oom": "out-of-memory"}
_DAYS_BACK = {"today": 0, "yesterday": 1}


def parse_criteria(
    names: Sequence[str] = (),
    users: Sequence[str] = (),
    states: Sequence[str] = (),
    since: str | None = None,
    until: str | None = None,
    folder: str | None = None,
    sweep: str | None = None,
) -> Criteria:
    for flag, texts in {"--name": names, "--user": users}.items():
        if len(texts) > MAX_ALTERNATIVES or not all(0 < len(text.strip()) <= LONGEST_NAME for text in texts):
            raise Refused(f"{flag} is empty or too long: give up to {MAX_ALTERNATIVES} of 1 to {LONGEST_NAME} letters.")
    if folder is not None and (not folder.strip() or "\0" in folder):
        raise Refused("--folder is not a path: write . for the current folder.")
    first = None if since is None else parse_past(since, "--since")
    last = None if until is None else parse_past(until, "--until", end_of_day=True)
    if first is not None and last is not None and first > last:
        raise Refused(f"--since {since} is later than --until {until}: swap them.")
    wanted, reasons = _parse_states(states)
    return Criteria(
        names=tuple(map(str.strip, names)),
        users=tuple(map(str.strip, users)),
        states=wanted,
        reasons=reasons,
        since=first,
        until=last,
        folder=folder and os.path.realpath(os.path.expanduser(folder)),  # a job's folder has no links in it
        sweep=None if sweep is None else resolve_id(sweep, viewing=True),
    )


def _parse_states(texts: Iterable[str]) -> tuple[tuple[State, ...], tuple[Reason, ...]]:
    states, reasons = dict[State, None](), dict[Reason, None]()
    for typed in split_lists(texts):
        word = typed.lower().replace("_", "-")
        if (word := _SYNONYMS.get(word, word)) in _STATES:
            states |= dict.fromkeys(_STATES[word])
        elif word in Reason:
            reasons[Reason(word)] = None
        else:
            choices = f"{', '.join(_STATES)}, or a reason such as timeout or out-of-memory"
            raise Refused(f"--state {typed[:100]!r} is not known: choose among {choices}.")
    if states and reasons:
        raise Refused(f"--state has both a state and the reason {next(iter(reasons))}: give only one kind.")
    return tuple(states), tuple(reasons)


def parse_past(text: str, option: str, end_of_day: bool = False) -> float:
    """Seconds since the epoch, from `3d`, `yesterday`, `09:00`, `2027-03-01` or `2027-03-01 08:00`, in local time."""
    word = " ".join(text.lower().split())
    if word == "now":
        return time.time()
    if ":" not in word:
        with suppress(Refused):
            return time.time() - parse_duration(word.removesuffix(" ago"))
    if re.fullmatch("[0-9]{1,2}:[0-9:]+", word):
        word = f"today {word}"
    day, _, clock = word.partition(" ")
    if day in _DAYS_BACK:
        day = str(date.today() - timedelta(days=_DAYS_BACK[day]))
    with suppress(ValueError, OverflowError):
        if re.match("[0-9]{4}-[0-9]{2}-[0-9]{2}", day):
            moment = datetime.fromisoformat(f"{day} {re.sub('^(?=[0-9]:)', '0', clock)}".strip().upper())
            is_whole_day = len(day) == len("2027-03-01") and not clock
            return (moment + timedelta(days=is_whole_day and end_of_day)).timestamp()
    forms = "3d, yesterday, 09:00, 2027-03-01 or '2027-03-01 08:00'"
    raise Refused(f"{option} {text[:100]!r} is not a time: write it like {forms}.")
