"""Who may use a booked card, before the booking and during it."""

from gpuq.scheduler.predictions import duration, limit_s
from gpuq.scheduler.snapshot import Booking, Snapshot, WaitingJob

# A job with no time limit starts on a card only this long before a booking, and this multiple of its expected duration.
NOTICE_S, CAUTION = 86400, 3


def barring(job: WaitingJob, snapshot: Snapshot, now: float) -> list[Booking]:
    """The bookings whose cards the job may not start on now."""
    if job.resources.preemptible:
        return []
    found = []
    for booking in snapshot.bookings:
        left_s = booking.begins_at - now
        if booking.user == job.user or booking.ends_at <= now or limit_s(job, snapshot) <= left_s:
            continue
        if limit_s(job, snapshot) <= snapshot.rules.short_s:
            # Only once the booking has begun is it known whether its owner has work for the card.
            barred = left_s > 0 or booking.user in snapshot.backlog.users()
        else:
            barred = bool(job.resources.time_s) or left_s < max(NOTICE_S, CAUTION * duration(job, snapshot).seconds)
        if barred:
            found.append(booking)
    return found


def booked_now(user: str, snapshot: Snapshot, now: float) -> set[int]:
    """The cards that are the user's own at present."""
    return {
        index
        for booking in snapshot.bookings
        if booking.user == user and booking.begins_at <= now < booking.ends_at
        for index in booking.gpus
    }
