"""Booking GPUs ahead."""

from datetime import datetime, timedelta
from typing import Unpack

from gpuq.api.arguments import CheckOptions, parse_options, refusing_invalid
from gpuq.client.connection import ask
from gpuq.models.bookings import BookingList, BookingView, CancelBooking, ListBookings
from gpuq.models.spec import Use
from gpuq.protocol import Message
from gpuq.submission.bookings import booking_request


class BookOptions(CheckOptions, total=False):
    begin: str | datetime | timedelta | None
    time: str | timedelta | None


@refusing_invalid()
def book(
    *, until: str | datetime | None = None, user: str | None = None, **options: Unpack[BookOptions]
) -> BookingView:
    """Like `gpuq book`: keeps GPUs for your jobs from `begin`, or now, for `time` or `until` then."""
    spec = parse_options(Use.BOOK, options, also=("until", "user"))
    return ask(booking_request(spec, None if until is None else str(until), user), BookingView)


def bookings() -> list[BookingView]:
    """Everyone's bookings that have not ended, the earliest first."""
    return list(ask(ListBookings(), BookingList).bookings)


@refusing_invalid()
def cancel_booking(booking: BookingView | int) -> None:
    ask(CancelBooking(id=booking.id if isinstance(booking, BookingView) else booking), Message)
