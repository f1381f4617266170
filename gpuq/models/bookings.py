"""GPUs that are kept for one person over a period: the record, the requests and their answers."""

from typing import Annotated

from pydantic import Field

from gpuq.models.base import Record
from gpuq.models.request import Resources
from gpuq.models.spec import Id, Name, Seconds


class Period(Record):
    begins_at: float
    ends_at: float

    def overlaps(self, other: Period) -> bool:
        return self.begins_at < other.ends_at and other.begins_at < self.ends_at


class BookingRecord(Period):
    id: int
    user: str
    uuids: tuple[str, ...]  # since a restart can renumber the GPUs

    @property
    def gpu_hours(self) -> float:
        return len(self.uuids) * (self.ends_at - self.begins_at) / 3600


class BookingView(Period):
    """What any user may know of a booking, and what --json prints."""

    id: int
    user: str
    gpus: tuple[int, ...]
    host: str | None = None  # in a lab with several hosts
    warnings: tuple[str, ...] = ()  # only in the answer to `Book`: what may keep its GPUs from being free in time


class BookingList(Record):
    bookings: tuple[BookingView, ...]  # the earliest first


class Book(Record):
    """Answered with a `BookingView`."""

    resources: Resources  # of these, only the number and the choice of GPUs count
    begins_at: Annotated[float, Field(gt=0, lt=2**33)] | None = None
    seconds: Seconds
    user: Name | None = None  # if not the caller


class ListBookings(Record):
    """Answered with a `BookingList`."""


class CancelBooking(Record):
    id: Id
