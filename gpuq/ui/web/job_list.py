"""The dashboard's list of jobs: from the address's query to a search, and back."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self
from urllib.parse import urlencode

from gpuq.errors import Refused
from gpuq.models.search import Criteria
from gpuq.models.states import State
from gpuq.protocol import MAX_OFFSET, Search

PAGE = 50
LONGEST_TEXT = 198  # what a search takes, less two wildcards
FIELDS = ("name", "user", "state", "sweep", "since", "until")
STATES = {"waiting": tuple(state for state in State if state.waiting)} | {str(state): (state,) for state in State}
_NUMBER = "[1-9][0-9]{0,14}"


def list_address(since: float | None = None, until: float | None = None, **filters: object) -> str:
    for name, moment in (("since", since), ("until", until)):
        filters[name] = moment and datetime.fromtimestamp(moment).isoformat(timespec="seconds")
    return _address(filters)


def _address(filters: Mapping[str, object]) -> str:
    query = urlencode({name: value for name, value in filters.items() if value}, errors="replace")
    return f"/jobs?{query}" if query else "/jobs"


@dataclass(frozen=True)
class Listing:
    filters: Mapping[str, str]  # as they were typed
    page: int

    @classmethod
    def parse(cls, query: Mapping[str, str]) -> Self:
        filters = {name: query.get(name, "").strip().removeprefix("\ufeff") for name in FIELDS}
        page = query.get("page", "").strip()
        return cls(filters | {"state": filters["state"].lower()}, int(page) if re.fullmatch(_NUMBER, page) else 1)

    @property
    def named_id(self) -> int | None:
        """Whoever types a number most likely wants the job that has it."""
        return int(match[1]) if (match := re.fullmatch(f"#?({_NUMBER})", self.filters["name"])) else None

    @property
    def offset(self) -> int:
        return (self.page - 1) * PAGE

    @property
    def search(self) -> Search:
        name, user, state, sweep, since, until = (self.filters[field] for field in FIELDS)
        if state and state not in STATES:
            raise Refused(f"{state[:40]!r} is not a state: choose one from the list.")
        if sweep and not re.fullmatch(_NUMBER, sweep):
            raise Refused(f"{sweep[:40]!r} is not a sweep's id: give its number.")
        if self.offset > MAX_OFFSET:
            raise Refused(f"Only the first {MAX_OFFSET:,} jobs have pages: narrow the search.")
        for text in (name, user):
            if len(text) > LONGEST_TEXT or "\0" in text:
                raise Refused(f"No job or user is called {text[:40]!r}: search for a part of a name.")
        criteria = Criteria(
            names=(name if {"*", "?"} & set(name) else f"*{name}*",) if name else (),
            users=(user,) if user else (),
            states=STATES.get(state, ()),
            sweep=int(sweep) if sweep else None,
            since=_moment(since, whole_day=False),
            until=_moment(until, whole_day=True),
        )
        return Search(criteria=criteria, limit=PAGE, offset=self.offset, public=True)

    def address(self, **changes: object) -> str:
        """Of the first page, unless another is among the changes."""
        return _address({**self.filters, **changes})

    def pages(self, total: int) -> dict[str, str | None]:
        """Where each control leads."""
        last = max(1, math.ceil(min(total, MAX_OFFSET) / PAGE))
        targets = {"Newest": 1, "← Newer": min(last, self.page - 1), "Older →": self.page + 1, "Oldest": last}
        return {
            label: self.address(page=page) if 1 <= page <= last and page != self.page else None
            for label, page in targets.items()
        }


def _moment(text: str, whole_day: bool) -> float | None:
    """With `whole_day`, a date with no time stands for the end of that day."""
    if not text:
        return None
    try:
        return (datetime.fromisoformat(text) + timedelta(days=whole_day and ":" not in text)).timestamp()
    except ValueError, OverflowError:
        raise Refused(f"{text[:40]!r} is not a date: write it like 2027-01-31.") from None
