"""Finds the jobs that the ids and options of Slurm's commands name."""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from operator import attrgetter

from gpuq.client.connection import Client, ask
from gpuq.client.naming import OPEN
from gpuq.client.search import complete, pages
from gpuq.errors import Refused
from gpuq.host.accounts import user_name
from gpuq.models.found import Found, FoundJob
from gpuq.models.search import Criteria
from gpuq.models.views import SweepView
from gpuq.protocol import MAX_LISTED, MAX_OFFSET, Search
from gpuq.slurm.columns import Detail
from gpuq.slurm.rows import STATES, Reference, Row, fold_arrays, is_folded, matches, state_name
lazy from gpuq.models.arrays import ArrayGroups, GroupArray


@dataclass(kw_only=True)
class Selection:
    """Whatever is empty selects every job."""

    references: Sequence[Reference] = ()
    names: Sequence[str] = ()
    users: Sequence[str] = ()  # names or uids
    mine: bool = False
    states: Collection[str] = ()
    since: float | None = None
    until: float | None = None
    detail: Detail = Detail.ALL  # what must be right about each job of a large array
    # Told of the hosts that do not answer, whose jobs are then left out. Without it, they make the search fail.
    warn: Callable[[str], None] | None = None

    def jobs(self) -> list[FoundJob]:
        """Oldest first."""
        states = {state for name in self.states for state in STATES[name][1]}
        if self.states and not states:
            return []
        criteria = Criteria(
            ids=tuple({reference.id for reference in self.references}),
            names=tuple(self.names),
            users=tuple(map(as_user_name, self.users)),
            mine=self.mine,
            states=tuple(states),
            since=self.since,
            until=self.until,
        )
        found: list[FoundJob] = []
        silent = set[str]()
        with Client.start() as client:
            for page in _pages(client, criteria, self.detail):
                found += (page if self.warn else complete(page)).jobs
                silent.update(page.silent_hosts)
        if silent and self.warn:
            self.warn(f"No word from {', '.join(sorted(silent))}: the jobs there are left out.")
        if self.references:
            found = list({job.id: job for _, job in matches(self.references, found)}.values())
        return [
            job
            for job in sorted(found, key=attrgetter("id"))
            # gpuq's search ignores case and takes wildcards, and Slurm's does neither.
            if (not self.names or job.name in self.names)
            and (not self.states or state_name(job.state, job.reason) in self.states)
        ]

    def rows(self, fold: bool = True) -> list[Row]:
        jobs, now = self.jobs(), time.time()
        if not fold:
            return [Row(job, now) for job in jobs]
        arrays = find_arrays(filter(is_folded, jobs))
        return fold_arrays(jobs, {array.id: array.max_running for array in arrays}, now)


def _pages(client: Client, criteria: Criteria, detail: Detail) -> Iterator[Found]:
    """Reads an array that fills a page in groups, and copies what the jobs of a group have in common."""
    if detail is Detail.ALL:
        yield from pages(client, criteria)
        return
    yield (page := client.call(Search(criteria=criteria, limit=MAX_LISTED), Found))
    if len(page.ids) < MAX_LISTED:
        return
    rest = client.call(Search(criteria=criteria, limit=2 * MAX_OFFSET, before=page.ids[-1], ids_only=True), Found)
    yield rest  # for its silent hosts
    left, grouped = dict.fromkeys(reversed(rest.ids), True), set[int]()  # the newest last
    while left:
        arrays = {job.sweep for job in page.jobs if job.array_index is not None}
        if len(arrays) == 1 and (array := arrays.pop()) and array not in grouped:
            grouped.add(array)
            for group in client.call(GroupArray(id=array, succeeded=detail is Detail.STATE), ArrayGroups).groups:
                wanted = [job_id for job_id in group.indices if left.pop(job_id, False)]
                yield Found.model_construct(jobs=tuple(map(group.job, wanted)))
        if batch := tuple(left.popitem()[0] for _ in range(min(len(left), MAX_LISTED))):
            yield (page := client.call(Search(criteria=criteria.but(ids=batch), limit=MAX_LISTED), Found))


def as_user_name(user: str) -> str:
    return user_name(int(user)) if user.isascii() and user.isdecimal() and len(user) < 10 else user


def find_arrays(members: Iterable[FoundJob]) -> list[SweepView]:
    arrays: list[SweepView] = []
    wanted = {job.sweep for job in members if job.sweep and job.array_index is not None}
    for ids in batched(wanted, MAX_LISTED, strict=False):
        with Client.start() as client:
            request = Search(criteria=Criteria(ids=ids, whole_sweeps=True), limit=MAX_LISTED)
            arrays += client.call(request, Found).sweeps
    return arrays


def fewest_ids(jobs: Sequence[FoundJob]) -> tuple[int, ...]:
    """Where these are all that is left of a large sweep, its id stands for them, and changing it takes one write."""
    chosen, whole = {job.id for job in jobs}, set[int]()
    for sweep, number in Counter(job.sweep for job in jobs).items():
        if sweep and number > MAX_LISTED:
            request = Search(criteria=Criteria(ids=(sweep,), states=OPEN), limit=MAX_OFFSET, ids_only=True)
            if chosen.issuperset(complete(ask(request, Found)).ids):
                whole.add(sweep)
    return (*whole, *(job.id for job in jobs if job.sweep not in whole))


def own_ids(references: Sequence[Reference]) -> tuple[int, ...]:
    """gpuq's ids for these. An array's id stays as it is, and so stands for all its jobs."""
    if step := next((each for each in references if each.step), None):
        raise Refused(f"gpuq keeps no record of steps: name the whole job, {step.id}.")
    ids = [each.id for each in references if not each.indices]
    members = [each for each in references if each.indices]
    if members == [_this_member()]:
        return (*ids, int(os.environ["GPUQ_JOB_ID"]))  # without reading through what may be a large array
    found = Selection(references=members, detail=Detail.STATE).jobs() if members else []
    met = {reference for reference, _ in matches(members, found)}
    if missing := next((each for each in members if each not in met), None):
        raise Refused(f"Job {missing.id} has no index {missing.indices[0].start}: `sacct -j {missing.id}` lists them.")
    return (*ids, *(job.id for job in found))


def _this_member() -> Reference | None:
    array, index, job = (os.environ.get(f"SLURM_{name}", "") for name in ("ARRAY_JOB_ID", "ARRAY_TASK_ID", "JOB_ID"))
    if array.isdecimal() and index.isdecimal() and job.isdecimal() and job == os.environ.get("GPUQ_JOB_ID"):
        return Reference(int(array), (range(int(index), int(index) + 1),))
    return None
