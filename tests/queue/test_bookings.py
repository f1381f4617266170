"""Making, listing and cancelling bookings."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from gpuq.errors import Refused
from gpuq.models.bookings import Book, BookingList, BookingView, ListBookings
from gpuq.models.request import Resources
from tests.box import until

ONE, OTHER = "daemon", "nobody"
SLEEP = ["sleep", "600"]
FROM_PYTHON = """
import datetime, gpuq
booking = gpuq.book(gpu_ids=[1, 3], begin=datetime.datetime.now() + datetime.timedelta(days=9), until="2h")
print(booking.gpus, round(booking.ends_at - booking.begins_at), booking.id == gpuq.bookings()[-1].id)
gpuq.cancel_booking(booking)
print(booking.id in [each.id for each in gpuq.bookings()])
"""


def listed(box):
    return box.ask(ListBookings(), BookingList).bookings


def test_bookings_get_the_surest_cards_never_overlap_and_outlive_the_daemon(box):
    asked = [{}, {"time_s": 3 * 3600}, {"time_s": 600}, {"preemptible": True}]
    jobs = [box.queue(SLEEP, resources=Resources(gpu_ids=(gpu,), **more)) for gpu, more in enumerate(asked)]
    for_one = ("book", "--user", f" {ONE.upper()} ", "--begin", "2h", "--time", "1h")
    said = box.gpuq(*for_one, "--gpus", "3").stdout.splitlines()
    assert said[0].startswith(f"Booking 1: GPUs 1,2,3 for {ONE}, ")
    assert len(said) == 2 and f"job {jobs[1]} may still be on GPU 1" in said[1]
    assert f"Only 1 GPU can be booked for all of that period ({ONE} has GPUs 1,2,3)" in box.refusal(
        *for_one, "--gpus", "2"
    )
    assert "no time limit" in json.loads(box.gpuq(*for_one, "--json").stdout)["warnings"][0]

    def book(_):
        try:
            return box.ask(Book(resources=Resources(), begins_at=time.time() + 86400, seconds=60), BookingView).gpus
        except Refused:
            return ()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(gpu for gpus in pool.map(book, range(8)) for gpu in gpus) == [0, 1, 2, 3]
    before = listed(box)
    box.ask(Book(resources=Resources(), seconds=1), BookingView)
    box.gpuq("daemon", "restart")
    until(lambda: listed(box) == before, "the brief booking to end")
    said, errors = box.popen(sys.executable, "-c", FROM_PYTHON).communicate(timeout=90)
    assert said == "(1, 3) 7200 True\nFalse\n", errors


def test_people_book_within_their_quota_and_allowance(lab):
    lab.configure(scheduling={"user_quotas": {"*": {"gpus": 2}}, "booking_gpu_hours": 10})
    lab.gpuq("daemon", "restart")
    assert "over your quota" in lab.refusal("book", "--gpus", "3", "--time", "1h", user=ONE)
    lab.gpuq("book", "--gpus", "2", "--begin", "1h", "--time", "4h", user=ONE)
    assert "quota of 2" in lab.refusal("book", "--begin", "4h", "--time", "2h", user=ONE)
    assert "you have 2 of your 10 left" in lab.refusal("book", "--begin", "6h", "--time", "3h", user=ONE)
    assert "administrator" in lab.refusal("book", "--user", ONE, "--time", "1h", user=OTHER)
    assert f"is {ONE}'s" in lab.refusal("book", "--cancel", "1", user=OTHER)
    lab.gpuq("book", "--user", ONE, "--begin", "1w", "--time", "2d")
    assert lab.gpuq("book", "--cancel", "1", user=ONE).stdout == "Cancelled booking 1.\n"
    assert lab.gpuq("book", user=OTHER).stdout.startswith(f"Booking 2: GPU 0 for {ONE}")
