"""The records that hosts exchange through their shared Redis."""

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.job import Job, Result, Route
from gpuq.models.request import Account
from gpuq.models.states import State
from gpuq.models.views import Status


def if_readable[Kind: Record](kind: type[Kind], text: bytes | str | None) -> Kind | None:
    """None for a record of a newer format. Hosts are upgraded one by one, so such records must be skipped."""
    try:
        record = kind.decode(text) if text else None
    except ValueError:
        return None
    return record if getattr(record, "format", FORMAT) <= FORMAT else None


class ForwardedJob(Record):
    """A job in the shared queue. Its environment is stored apart, and only the host that takes it reads that."""

    format: int = FORMAT
    job: Job
    search_path: str  # its PATH, so that a host can check for its program

    @property
    def route(self) -> Route:
        assert self.job.route
        return self.job.route


class Ending(Record):
    """How a job or sweep ended, for the hosts that have a stub of it."""

    format: int = FORMAT
    result: Result


class Heartbeat(Record):
    """One host's status, which it publishes every second."""

    format: int = FORMAT
    at: float  # by Redis's clock, the only one that all hosts share
    status: Status  # as any user may see it
    counts: dict[str, dict[State, int]] = Field(default_factory=dict)  # by user
    standings: dict[str, float] = Field(default_factory=dict)
    cards: dict[str, int] = Field(default_factory=dict)  # how many each user's jobs are on
    ram_mib: int
    reasons: dict[int, str] = Field(default_factory=dict)  # why it has not taken the first shared jobs


class Question(Record):
    """A client's request, passed on to the host that owns its job."""

    format: int = FORMAT
    token: str
    sender: str
    account: Account
    is_admin: bool
    label: str
    body: str


class Response(Record):
    token: str
    parts: tuple[str, ...] = ()
    refusal: str | None = None
    failure: str | None = None
