"""Each waiting job's place in line, which every view takes from here.

The scheduler's own order gives the first places. Working it out further would take too long, and it would change before
those jobs came up, so behind them the users take turns, each with their jobs in the order that they asked for.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from operator import itemgetter

from gpuq.daemon.job_table import WINDOW, JobTable
from gpuq.models.states import State
from gpuq.models.sweep import Sweep
from gpuq.scheduler.backlog import SortKey
from gpuq.scheduler.order import first_in_order
from gpuq.scheduler.snapshot import Snapshot

# To find the first places, the scheduler weighs as many of each user's jobs as there are such places.
FEWEST_FIRST, MOST_WEIGHED = 10, 240


@dataclass
class _Rest:
    """One user's jobs behind the first places."""

    keys: list[SortKey]  # of all their jobs in the backlog; each ends with the id
    placed: list[SortKey] = field(default_factory=list)  # those of them that have one of the first places
    # Sweeps with members that have no record yet, each with the key of a member that has.
    sweeps: list[tuple[Sweep, SortKey]] = field(default_factory=list)

    @cached_property
    def size(self) -> int:
        return len(self.keys) - len(self.placed) + sum(sweep.unmade for sweep, _ in self.sweeps)

    def turn(self, key: SortKey) -> int:
        """How many of them come before that one."""
        turn = bisect_left(self.keys, key) - bisect_left(self.placed, key)
        for sweep, member in self.sweeps:
            if member[:-1] == key[:-1]:
                position = min(sweep.size, max(sweep.made, key[-1] - sweep.id - 1))
                turn += position - sweep.made - bisect_left(sweep.made_early, position)
            elif member < key:
                turn += sweep.unmade
        return turn


class Places:
    """Like the snapshot that it is made from, it must not be kept across an `await`."""

    def __init__(self, snapshot: Snapshot, now: float, job_table: JobTable) -> None:
        self._backlog, self._job_table = snapshot.backlog, job_table
        # The scheduler sees only a window of a sweep's jobs. The number must not depend on the view that asks.
        number = min(WINDOW, max(FEWEST_FIRST, MOST_WEIGHED // max(1, len(self._backlog.users()))))
        self.first = {job.id: place for place, job in enumerate(first_in_order(snapshot, now, number), 1)}

    def of(self, job_id: int, sweep_id: int | None = None) -> int | None:
        """None for a job that is not free to start."""
        if place := self.first.get(job_id):
            return place
        if job := self._backlog.get(job_id):
            return self._place(job.user, self._rests[job.user].turn(self._backlog.sort_key(job_id)))
        if (sweep := self._job_table.sweeps.get(sweep_id or 0)) and not sweep.has_record(job_id):
            user = sweep.template.account.name
            for other, member in self._rests[user].sweeps if user in self._rests else ():
                if other.id == sweep.id:
                    return self._place(user, self._rests[user].turn((*member[:-1], job_id)))
        return None

    def of_user(self, user: str, limit: int | None = None) -> dict[int, int]:
        """By id, the places of the user's jobs that have records: all those among the first, and `limit` more."""
        if not (rest := self._rests.get(user)):
            return {}
        keys = list(islice((key for key in rest.keys if key[-1] not in self.first), limit))
        places = list(islice(chain.from_iterable(self._rounds(user)), rest.turn(keys[-1]) + 1 if keys else 0))
        if rest.sweeps:  # some of the turns are those of members with no record
            places = [places[rest.turn(key)] for key in keys]
        first = {key[-1]: self.first[key[-1]] for key in rest.placed}
        return first | dict(zip(map(itemgetter(-1), keys), places, strict=True))

    @cached_property
    def _rests(self) -> dict[str, _Rest]:
        """In the order in which the users take turns."""
        backlog = self._backlog
        users = sorted(backlog.users(), key=lambda user: backlog.sort_keys(user)[0])
        rests = {user: _Rest(backlog.sort_keys(user)) for user in users}
        for key in sorted(map(backlog.sort_key, self.first)):
            rests[backlog[key[-1]].user].placed.append(key)
        for sweep in self._job_table.sweeps.values():
            if sweep.unmade and sweep.template.state is State.QUEUED:
                members = sorted(self._job_table.members[sweep.id], reverse=True)
                if member := next(filter(None, map(backlog.get, members)), None):
                    rests[member.user].sweeps.append((sweep, backlog.sort_key(member.id)))
        return rests

    def _rounds(self, user: str) -> Iterator[range]:
        """The places of the user's turns, in a range for each stretch in which the same users have jobs left."""
        left = {name: rest.size for name, rest in self._rests.items() if rest.size}
        start, turn = len(self.first) + 1, 0
        while user in left:
            until = min(left.values())
            end = start + (until - turn) * len(left)
            yield range(start + list(left).index(user), end, len(left))
            start, turn, left = end, until, {name: size for name, size in left.items() if size > until}

    def _place(self, user: str, turn: int) -> int | None:
        for places in self._rounds(user):
            if turn < len(places):
                return places[turn]
            turn -= len(places)
        return None
