"""`gpuq book`."""

from typing import Annotated

from typer import Option

from gpuq.cli import options
from gpuq.cli.output import print_json, say
from gpuq.client.connection import ask
from gpuq.errors import Refused
from gpuq.models.bookings import BookingList, BookingView, CancelBooking, ListBookings
from gpuq.models.spec import JobSpec, Use
from gpuq.moments import format_period
from gpuq.protocol import Message
from gpuq.submission.bookings import booking_request
from gpuq.text import name_gpus
from gpuq.units import parse_integer


@options.job_options(
    Use.BOOK,
    gpus="How many GPUs; by default, one.",
    time="For how long, such as 8h.",
    begin="From when, such as 18:00 or 'tomorrow 9:00'; by default, now.",
)
def book(
    spec: JobSpec,
    until: Annotated[str | None, Option("--until", metavar="WHEN", help="Its end, in place of --time.")] = None,
    user: Annotated[str | None, Option("--user", "-u", metavar="NAME", help="For this person.")] = None,
    cancel: Annotated[str | None, Option("--cancel", metavar="ID", help="Cancel this booking.")] = None,
    json: options.Json = False,
) -> None:
    """Keep GPUs for your jobs over a period. With no options, list the bookings.

    Others' short and preemptible jobs use the GPUs until your jobs need them.

    \b
    gpuq book --gpus 2 --begin 'tomorrow 9:00' --until 18:00
    gpuq book --cancel 3
    """
    is_new = bool(spec.given()) or until is not None
    if cancel is not None:
        if is_new or user is not None:
            raise Refused("--cancel takes no other option: to change a booking, cancel it and then book again.")
        if not 0 < (booking_id := parse_integer(cancel, "--cancel")) < 2**53:
            raise Refused(f"There is no booking {booking_id}: `gpuq book` lists the bookings.")
        answer = ask(CancelBooking(id=booking_id), Message)
        print_json(answer) if json else say(answer.text)
    elif is_new:
        booking = ask(booking_request(spec, until, user), BookingView)
        print_json(booking) if json else _say(booking)
    else:
        listed = ask(ListBookings(), BookingList).bookings
        bookings = tuple(each for each in listed if user is None or each.user.lower() == user.strip().lower())
        if json:
            print_json(BookingList(bookings=bookings))
        elif not bookings:
            say("No GPU is booked. To book one: `gpuq book --begin 18:00 --time 4h`.")
        for booking in () if json else bookings:
            _say(booking)


def _say(booking: BookingView) -> None:
    where = name_gpus(booking.gpus) + (f" of {booking.host}" if booking.host else "")
    say(f"Booking {booking.id}: {where} for {booking.user}, {format_period(booking.begins_at, booking.ends_at)}.")
    for warning in booking.warnings:
        say(warning)
