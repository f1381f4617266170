"""Making, listing and cancelling bookings."""

import pwd
import time
from dataclasses import dataclass

from gpuq.daemon import directory
from gpuq.daemon.caller import Caller
from gpuq.daemon.cluster import Cluster
from gpuq.daemon.configuration import Configuration
from gpuq.daemon.job_table import JobTable
from gpuq.daemon.monitor import JUST_READ_S, Monitor
from gpuq.daemon.scheduler import Scheduler
from gpuq.daemon.state import BOOKING_WINDOW_S, DaemonState
from gpuq.errors import Refused, Unavailable
from gpuq.host.accounts import group_names
from gpuq.models.bookings import Book, BookingList, BookingRecord, BookingView, CancelBooking, ListBookings, Period
from gpuq.models.request import Account, Resources
from gpuq.protocol import Message
from gpuq.scheduler.admission import gpu_quota, refusal
from gpuq.scheduler.booking_cards import choose_cards, most_at_once, warnings
from gpuq.text import count
from gpuq.units import format_duration

# Every save of the daemon's state holds all bookings.
MOST_A_USER = 50


def _look_up(name: str) -> Account:
    entry = pwd.getpwnam(name)
    groups = directory.group_list(entry.pw_name, entry.pw_gid)
    return Account(name=entry.pw_name, uid=entry.pw_uid, gid=entry.pw_gid, groups=groups)


_accounts = directory.BackgroundCache(_look_up)


@dataclass
class Bookings:
    configuration: Configuration
    state: DaemonState
    job_table: JobTable
    monitor: Monitor
    scheduler: Scheduler
    cluster: Cluster

    async def book(self, caller: Caller, request: Book) -> BookingView:
        owner, wanted = await self._owner(caller, request.user), request.resources
        resources = Resources(gpus=wanted.gpus, gpu_type=wanted.gpu_type, gpu_ids=wanted.gpu_ids)
        if not resources.gpus:
            raise Refused("--gpus 0 books nothing: ask for at least one GPU.", "gpus")
        await self.monitor.fresh(JUST_READ_S)
        if problem := self.scheduler.storage_problem:
            raise Unavailable(f"Nothing was booked, because {problem}: try again when that is over.")
        drawn = await self.cluster.draw_ids(1)
        # Nothing is awaited from here until the booking is recorded, so two requests cannot get the same card.
        snapshot, begins_at = self.scheduler.snapshot(), max(time.time(), request.begins_at or 0)
        period = Period(begins_at=begins_at, ends_at=begins_at + request.seconds)
        if cause := refusal(resources, owner.name, group_names(owner), snapshot.cards, snapshot.rules, 0):
            raise Refused(cause, cause.option)
        self._check_quota(owner, resources.gpus, period)
        if not caller.is_admin:
            self._check_allowance(owner.name, resources.gpus, request.seconds)
        cards = choose_cards(resources, owner.name, period, snapshot)
        booking_id = self.state.last_booking = max(self.state.last_booking + 1, drawn or 0)
        common = {"id": booking_id, "user": owner.name, **period.model_dump()}
        self.state.bookings[booking_id] = BookingRecord(**common, uuids=tuple(card.uuid for card in cards))
        await self._store()
        return BookingView(
            **common,
            gpus=tuple(card.index for card in cards),
            host=self.cluster.name,
            warnings=tuple(warnings(cards, owner.name, period, snapshot)),
        )

    async def _owner(self, caller: Caller, name: str | None) -> Account:
        if name is None or caller.account.name in (name := name.strip(), name.lower()):
            return caller.account
        caller.must_be_admin("book for someone else")
        if not name.isprintable() or not (
            account := await _accounts.fetch(name) or await _accounts.fetch(name.lower())
        ):
            raise Refused(f"This machine has no user {name!r}: give the name that they log in with.", "user")
        await directory.learn(account)
        return account

    def _check_quota(self, owner: Account, gpus: int, period: Period) -> None:
        quota = gpu_quota(owner.name, group_names(owner), self.configuration.settings.scheduling)
        held = most_at_once([booking for booking in self._all() if booking.user == owner.name], period)
        if held + gpus > quota:
            raise Refused(
                f"{owner.name} has already booked {count(held, 'GPU')} in that period, of a quota of {int(quota)}: "
                "choose another time, or cancel a booking.",
                "gpus",
            )

    def _check_allowance(self, user: str, gpus: int, seconds: float) -> None:
        """Bookings that have lately ended count too, or one after another would keep the GPUs for good."""
        if not (allowed := self.configuration.settings.scheduling.booking_gpu_hours):
            raise Refused("Only an administrator can book GPUs here: ask one.")
        own = [booking for booking in self.state.recent_bookings() if booking.user == user]
        if len(own) >= MOST_A_USER:
            raise Refused(f"You have {MOST_A_USER} recent or coming bookings, which is the most: make longer ones.")
        left, asked = max(0, allowed - sum(booking.gpu_hours for booking in own)), gpus * seconds / 3600
        if asked > left + 1e-6:
            window = format_duration(BOOKING_WINDOW_S)
            raise Refused(
                f"That is {asked:.4g} GPU-hours, and you have {left:.4g} of your {allowed} left (bookings count until "
                f"{window} after their end): book less, or ask an administrator."
            )

    def _all(self) -> list[BookingView]:
        here = self.state.booking_views(self.monitor.attribution.cards, self.cluster.name)
        return sorted([*here, *self.cluster.bookings_elsewhere()], key=lambda booking: (booking.begins_at, booking.id))

    async def list_all(self, _caller: Caller, _request: ListBookings) -> BookingList:
        return BookingList(bookings=tuple(self._all()))

    async def cancel(self, caller: Caller, request: CancelBooking) -> Message:
        now, booking = time.time(), self.state.bookings.get(request.id)
        if not booking or booking.ends_at <= now:
            if other := next((each for each in self.cluster.bookings_elsewhere() if each.id == request.id), None):
                raise Refused(f"Booking {other.id} is on {other.host}: cancel it there.")
            raise Refused(f"There is no booking {request.id}, or it has ended: `gpuq book` lists the bookings.")
        if booking.user != caller.account.name and not caller.is_admin:
            raise Refused(f"Booking {booking.id} is {booking.user}'s: only they or an administrator can cancel it.")
        del self.state.bookings[booking.id]
        if booking.begins_at < now:  # the part that has passed still counts
            self.state.bookings[booking.id] = booking.but(ends_at=now)
        await self._store()
        return Message(text=f"Cancelled booking {booking.id}.")

    async def _store(self) -> None:
        self.state.save()
        self.scheduler.wake()
        await self.job_table.flush()
