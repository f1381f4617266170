"""What a search answers."""

from pydantic import Field

from gpuq.models.base import Record
from gpuq.models.views import JobLine, SweepView


class FoundJob(JobLine):
    """Only its owner and administrators get its command, paths and parameters."""

    mine: bool = False
    elsewhere: bool = False  # it is on another host than the one that was asked
    rerun_of: int | None = None  # the id of its first run
    argv: tuple[str, ...] | None = None
    folder: str | None = None
    log: str | None = None
    error_log: str | None = None
    copies: tuple[str, ...] = ()  # of its script and its code
    parameters: dict[str, str] = Field(default_factory=dict)  # its values, if it is in a sweep
    array_index: int | None = None  # if it is in an --array

    def run_s(self, now: float) -> float | None:
        """Of its latest attempt."""
        return round(max(0, (self.ended_at or now) - self.started_at), 3) if self.started_at else None


class Found(Record):
    """One page of a search, newest first."""

    ids: tuple[int, ...] = ()
    jobs: tuple[FoundJob, ...] = ()
    sweeps: tuple[SweepView, ...] = ()
    total: int | None = None  # on all pages together; None after `before`, which saves counting
    silent_hosts: tuple[str, ...] = ()  # they did not answer, so their jobs are missing
