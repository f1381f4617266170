"""What the hosts of one lab tell each other through their shared Redis."""

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.job import Job, Result, Route
from gpuq.models.request import Account
from gpuq.models.states import State
from gpuq.models.views import Status


def if_readable[Told: Record](kind: type[Told], text: bytes | str | None) -> Told | None:
    """Hosts are upgraded one by one, so what another gpuq wrote is left for those that understand it."""
    try:
        record = kind.decode(text) if text else None
    except ValueError:
        return None
    return record if getattr(record, "format", FORMAT) <= FORMAT else None


class ForwardedJob(Record):
    """A job in the shared queue. Its environment travels apart, to the host that takes it."""

    format: int = FORMAT
    job: Job
    search_path: str

    @property
    def route(self) -> Route:
        assert self.job.route
        return self.job.route


class Ending(Record):
    format: int = FORMAT
    result: Result


class Heartbeat(Record):
    """One host's word about itself, renewed every second."""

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
