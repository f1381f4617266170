"""From what a user typed to a request for a booking."""

import time

from gpuq.errors import Refused
from gpuq.models.bookings import Book
from gpuq.models.request import Resources
from gpuq.models.spec import JobSpec
from gpuq.moments import format_moment, parse_end


def booking_request(spec: JobSpec, until: str | None, user: str | None) -> Book:
    if (until is None) == (spec.time_s is None):
        raise Refused("Say how long to book for: give either --time, such as 8h, or --until, such as 18:00.", "time")
    begins_at = spec.begin_at or time.time()
    if (seconds := spec.time_s or parse_end(until or "", "--until", begins_at) - begins_at) < 1:
        raise Refused(f"The booking would end as it begins, on {format_moment(begins_at)}: give it a later end.")
    gpus = len(spec.gpu_ids) if spec.gpus is None and spec.gpu_ids else spec.gpus
    return Book(resources=Resources().amended(spec.but(gpus=gpus)), begins_at=spec.begin_at, seconds=seconds, user=user)
