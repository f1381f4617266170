"""Jobs in Slurm's terms: their ids, states and reasons."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

from gpuq.errors import Refused
from gpuq.models.found import FoundJob
from gpuq.models.states import Reason, State
from gpuq.slurm.options import split_outside_brackets
from gpuq.slurm.site import node_name

# Each of Slurm's states, its code, and the states here that can show as it. A paused job is RUNNING, since submitit
# takes SUSPENDED for an end.
STATES: dict[str, tuple[str, tuple[State, ...]]] = {
    "PENDING": ("PD", (State.QUEUED, State.HELD)),
    "RUNNING": ("R", (State.RUNNING,)),
    "COMPLETED": ("CD", (State.SUCCEEDED,)),
    "CANCELLED": ("CA", (State.CANCELLED,)),
    "FAILED": ("F", (State.FAILED,)),
    "TIMEOUT": ("TO", (State.FAILED,)),
    "NODE_FAIL": ("NF", (State.FAILED,)),
    "OUT_OF_MEMORY": ("OOM", (State.FAILED,)),
    "BOOT_FAIL": ("BF", ()),
    "COMPLETING": ("CG", ()),
    "CONFIGURING": ("CF", ()),
    "DEADLINE": ("DL", ()),
    "PREEMPTED": ("PR", ()),
    "REQUEUED": ("RQ", ()),
    "RESIZING": ("RS", ()),
    "REVOKED": ("RV", ()),
    "STOPPED": ("ST", ()),
    "SUSPENDED": ("S", ()),
}
OPEN = frozenset({"PENDING", "RUNNING"})
# Slurm's OUT_OF_MEMORY is about host RAM. A job that runs out of GPU memory there has FAILED.
_FAILURES = {
    Reason.TIMEOUT: "TIMEOUT",
    Reason.OUT_OF_RAM: "OUT_OF_MEMORY",
    Reason.LOST: "NODE_FAIL",
    Reason.GPU_FAULT: "NODE_FAIL",
}
_END_REASONS = {"FAILED": "NonZeroExitCode", "TIMEOUT": "TimeLimit", "OUT_OF_MEMORY": "OutOfMemory"}
# By how gpuq's own explanation begins.
_WAIT_REASONS = {
    "held by": "JobHeldAdmin",
    "held": "JobHeldUser",
    "after": "Dependency",
    "begins in": "BeginTime",
    "its sweep is at": "JobArrayTaskLimit",
    "later in sweep": "Priority",
}
_NUMBER = "[0-9]{1,15}"
_SPAN = f"{_NUMBER}(?:-{_NUMBER})?"
_REFERENCE = re.compile(
    rf"(0*[1-9][0-9]{{0,14}})(?:_(?:({_NUMBER})|\*|\[({_SPAN}(?:,{_SPAN})*)(?:%[0-9]+)?\]))?(\.\w+)?"
)


@cache
def state_name(state: State, reason: Reason | None = None) -> str:
    if state is State.FAILED and reason in _FAILURES:
        return _FAILURES[reason]
    return next(name for name, (_, states) in STATES.items() if state in states)


def parse_states(words: Iterable[str]) -> frozenset[str]:
    found = set[str]()
    for word in words:
        if not (named := {name for name, (code, _) in STATES.items() if word.upper() in (name, code, "ALL")}):
            raise Refused(f"{word!r} is not a job's state: write it like PENDING, RUNNING, COMPLETED or FAILED.")
        found |= named
    return frozenset(found)


class Reference(NamedTuple):
    """What `7`, `7_3`, `7_[1-4]` or `7.0` names."""

    id: int
    indices: tuple[range, ...] = ()
    step: str | None = None

    def covers(self, job: FoundJob) -> bool:
        if self.step:
            return False  # gpuq keeps no record of steps
        if self.indices:
            index = job.array_index
            return index is not None and array_id(job) == self.id and any(index in span for span in self.indices)
        return self.id in (job.id, job.sweep)


def array_id(job: FoundJob) -> int:
    """The rerun of one job of an array is an array of its own."""
    return job.id if job.array_index is None else job.sweep or job.id


def matches(references: Iterable[Reference], jobs: Iterable[FoundJob]) -> Iterator[tuple[Reference, FoundJob]]:
    """Each job with each reference that covers it. A tool can name thousands of an array's jobs one by one."""
    by_key = defaultdict[tuple[int, int | None], list[Reference]](list)
    for reference in references:
        is_single = len(reference.indices) == 1 and len(reference.indices[0]) == 1
        by_key[reference.id, reference.indices[0].start if is_single else None].append(reference)
    for job in jobs:
        for key in by_key.keys() & {(job.id, None), (job.sweep, None), (array_id(job), job.array_index)}:
            yield from ((reference, job) for reference in by_key[key] if reference.covers(job))


def parse_references(words: Iterable[str]) -> list[Reference]:
    references = []
    for word in (word for text in words for word in split_outside_brackets(text) or [text]):
        if not (match := _REFERENCE.fullmatch(word)):
            raise Refused(f"Invalid job id {word[:100]!r}: write it like 12, or 12_3 for a job of an array.")
        spans = (span.split("-") for span in (match[2] or match[3] or "").split(",") if span)
        references.append(Reference(int(match[1]), tuple(range(int(s[0]), int(s[-1]) + 1) for s in spans), match[4]))
    return references


@dataclass(frozen=True, slots=True)
class Row:
    """A line of a listing: one job, or the waiting jobs of an array."""

    job: FoundJob
    now: float
    indices: str | None = None  # if it stands for several, such as 1-5,8%2

    @property
    def id(self) -> str:
        if self.indices:
            return f"{self.array_id}_[{self.indices}]"
        return str(self.job.id) if self.job.array_index is None else f"{self.array_id}_{self.job.array_index}"

    @property
    def raw_id(self) -> int:
        return self.array_id if self.indices else self.job.id

    @property
    def array_id(self) -> int:
        return array_id(self.job)

    @property
    def index(self) -> str:
        return self.indices or ("N/A" if self.job.array_index is None else str(self.job.array_index))

    @property
    def state(self) -> str:
        return state_name(self.job.state, self.job.reason)

    @property
    def reason(self) -> str:
        if not self.job.state.waiting:
            return _END_REASONS.get(self.state, "None")
        message = self.job.message or ""
        reason = next((reason for start, reason in _WAIT_REASONS.items() if message.startswith(start)), "Resources")
        return "JobArrayTaskLimit" if reason == "Priority" and "%" in (self.indices or "") else reason

    @property
    def node(self) -> str:
        return self.job.host or node_name() if self.job.started_at else ""

    @property
    def run_s(self) -> float:
        return (self.job.ended_at or self.now) - self.job.started_at if self.job.started_at else 0

    @property
    def exit_code(self) -> str:
        """The code and the signal. A script can itself exit with 137, so only gpuq's own stops count as signals."""
        code = self.job.exit_code or 0
        if code > 128 and self.job.reason is not Reason.ERROR:
            return f"0:{code - 128}"
        return f"{code or int(self.state == 'FAILED')}:0"

    @property
    def ram(self) -> str:
        mib = self.job.resources.ram_mib
        return "0" if not mib else f"{mib}M" if mib % 1024 else f"{mib // 1024}G"

    @property
    def tres(self) -> str:
        asked = self.job.resources
        gpu_mib = self.job.reserved_mib or asked.mem_mib
        parts = {"gres/gpu": asked.gpus, "gres/gpumem": gpu_mib and f"{gpu_mib}M", "mem": asked.ram_mib and self.ram}
        return ",".join([*(f"{name}={value}" for name, value in parts.items() if value), "node=1"])


def fold_arrays(jobs: Sequence[FoundJob], limits: Mapping[int, int | None], now: float) -> list[Row]:
    """Gives the jobs of an array that have yet to start one row. `limits` has each array's --max-running."""
    groups = defaultdict[tuple[int, State], list[FoundJob]](list)
    for job in jobs:
        groups[array_id(job) if is_folded(job) else job.id, job.state].append(job)
    rows = []
    for first, *others in groups.values():
        indices = None
        if others:
            limit = limits.get(array_id(first))
            indices = _spans(sorted(job.array_index or 0 for job in (first, *others))) + (f"%{limit}" if limit else "")
        rows.append(Row(first, now, indices))
    return rows


def is_folded(job: FoundJob) -> bool:
    return job.array_index is not None and job.state.waiting and not job.attempt


def _spans(numbers: Sequence[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
