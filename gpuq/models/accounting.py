"""What each person has used. Reports, the dashboard and metrics all show these figures, computed here."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Self

from pydantic import Field

from gpuq.models.base import Record
from gpuq.models.job import Job
from gpuq.models.states import Reason

WAIT_BOUNDS_S = (1, 10, 60, 600, 3600, 4 * 3600, 86400)
LONG_WAIT_S = 3600


class Use(Record):
    """Every figure only grows, so the use in a period is the difference between two totals."""

    reserved_s: float = 0  # times are in GPU-seconds: half a card for a minute is 30
    preemptible_s: float = 0  # a part of reserved_s
    busy_s: float = 0
    idle_s: float = 0
    unmeasured_s: float = 0
    outside_s: float = 0
    waited_s: float = 0
    waits: tuple[int, ...] = (0,) * (len(WAIT_BOUNDS_S) + 1)  # a histogram of started jobs, by WAIT_BOUNDS_S
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    out_of_memory: int = 0  # attempts, so also those that were tried again

    @classmethod
    def of_attempt(cls, job: Job, now: float) -> Self:
        """The use of the job's last attempt so far. Idle, unmeasured and outside time come from samples instead."""
        attempt = job.attempt
        figures: dict[str, Any] = {
            "reserved_s": attempt.share * attempt.run_s(now),
            "busy_s": sum(gpu.busy_s for gpu in attempt.usage.gpus.values()),
        }
        if job.resources.preemptible:
            figures["preemptible_s"] = figures["reserved_s"]
        if job.attempt_number == 1 and not (attempt.result and attempt.result.again == "wait"):
            figures["waited_s"] = waited_s = max(0, attempt.started_at - job.free_at)
            place = bisect_left(WAIT_BOUNDS_S, waited_s)
            figures["waits"] = [int(each == place) for each in range(len(WAIT_BOUNDS_S) + 1)]
        if result := attempt.result:
            figures["out_of_memory"] = int(result.reason is Reason.OUT_OF_MEMORY)
            if not result.again:
                figures[result.state] = 1
        return cls(**figures)

    def plus(self, other: Self) -> Self:
        return self._combine(other, operator.add)

    def since(self, earlier: Self) -> Self:
        return self._combine(earlier, lambda now, then: max(0, now - then))

    def at_least(self, other: Self) -> Self:
        return self._combine(other, max)

    def _combine(self, other: Self, operation: Callable[[Any, Any], Any]) -> Self:
        theirs = vars(other)
        figures = {name: operation(value, theirs[name]) for name, value in vars(self).items() if name != "waits"}
        return type(self)(**figures, waits=tuple(map(operation, self.waits, other.waits, strict=True)))


NOTHING = Use()


class Totals(Record):
    """Each person's use from the queue's first day until `at`."""

    at: float
    people: dict[str, Use] = Field(default_factory=dict)


class ReportLine(Record):
    user: str
    reserved_gpu_hours: float
    used_gpu_hours: float
    idle_gpu_hours: float
    unmeasured_gpu_hours: float
    outside_gpu_hours: float
    started: int
    mean_wait_s: float | None = None
    waited_over_an_hour: int
    succeeded: int
    failed: int
    cancelled: int
    out_of_memory: int
    preemptible_gpu_hours: float = 0

    @classmethod
    def of(cls, user: str, use: Use) -> Self:
        started = sum(use.waits)
        return cls(
            user=user,
            reserved_gpu_hours=use.reserved_s / 3600,
            used_gpu_hours=use.busy_s / 3600,
            idle_gpu_hours=use.idle_s / 3600,
            unmeasured_gpu_hours=use.unmeasured_s / 3600,
            outside_gpu_hours=use.outside_s / 3600,
            started=started,
            mean_wait_s=use.waited_s / started if started else None,
            waited_over_an_hour=sum(use.waits[WAIT_BOUNDS_S.index(LONG_WAIT_S) + 1 :]),
            succeeded=use.succeeded,
            failed=use.failed,
            cancelled=use.cancelled,
            out_of_memory=use.out_of_memory,
            preemptible_gpu_hours=use.preemptible_s / 3600,
        )


class Report(Record):
    since: float
    until: float
    people: tuple[ReportLine, ...]  # the heaviest user first
    total: ReportLine
    missing: tuple[str, ...] = ()  # hosts that could not be asked

    @classmethod
    def between(cls, earlier: Totals, later: Totals, user: str | None) -> Self:
        gains = {name: use.since(earlier.people.get(name, NOTHING)) for name, use in later.people.items()}
        uses = {name: use for name, use in gains.items() if user in (None, name) and use != NOTHING}
        total = reduce(Use.plus, uses.values(), NOTHING)
        order = sorted(uses, key=lambda name: (-uses[name].reserved_s - uses[name].outside_s, name))
        people = tuple(ReportLine.of(name, uses[name]) for name in order)
        return cls(since=earlier.at, until=later.at, people=people, total=ReportLine.of("all", total))

    @classmethod
    def joined(cls, reports: Sequence[Self], missing: Sequence[str]) -> Self:
        """Adds up the reports of several hosts."""
        lines: dict[str, list[ReportLine]] = {}
        for line in (line for report in reports for line in report.people):
            lines.setdefault(line.user, []).append(line)
        people = sorted(
            map(_sum, lines.values()), key=lambda line: (-line.reserved_gpu_hours - line.outside_gpu_hours, line.user)
        )
        since, total = min(report.since for report in reports), _sum([report.total for report in reports])
        return cls(since=since, until=reports[0].until, people=tuple(people), total=total, missing=tuple(missing))


def _sum(lines: Sequence[ReportLine]) -> ReportLine:
    figures: dict[str, Any] = {
        name: sum(getattr(line, name) for line in lines)
        for name in ReportLine.model_fields.keys() - {"user", "mean_wait_s"}
    }
    waited_s = sum((line.mean_wait_s or 0) * line.started for line in lines)
    return lines[0].but(**figures, mean_wait_s=waited_s / figures["started"] if figures["started"] else None)
