"""A short job in a paused job's room loses nothing by being there, and cannot keep that job waiting."""

from gpuq.scheduler.growth import allowances
from gpuq.scheduler.overuse import overuses
from tests.box import simjob
from tests.pausing.jobs import goes_on, rests, training
from tests.scheduler.lab import CAPACITY, MINUTE, G, Lab


def test_a_guest_cannot_prolong_its_stay_and_is_not_blamed_for_the_room_that_it_lacked(make_box):
    box = make_box([11264]).start()
    long = box.submit(*training("long"))
    box.when(long, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    guest = box.submit("--time", "5m", *training("guest"))
    rests(box, long)
    goes_on(box, "guest")
    box.when(guest, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    assert f"in the room of job {long}" in box.refusal("pause", guest)
    assert "at most 1h" in box.refusal("edit", guest, "--time", "10d")
    box.gpuq("edit", guest, "--time", "1h")
    box.gpuq("cancel", guest)
    goes_on(box, "long")

    assert "without --time it waits" in box.gpuq("run", "--time", "5m", *simjob(10900, 0.1), code=1).stderr
    goes_on(box, "long")

    # It fails at once, before any sample has seen the two jobs on one card.
    large = box.submit("--time", "5m", *simjob(10900, 0.1))
    assert "shared with a paused job" in box.printed(large, "ran out of GPU memory")
    goes_on(box, "long")
    box.gpuq("cancel", long)
    assert box.ended(large).state == "succeeded"


def lab_with_guest(**guest_asks):
    lab = Lab(gpus=1)
    lab.remember("test.py", need_mib=2 * G, seconds=10)
    long = lab.occupy(0)
    lab.observe(long, resting_mib=G)
    guest = lab.submit(command="test.py", time_s=MINUTE, **guest_asks)
    lab.step()
    assert list(lab.settle()) == [guest]
    return lab, long, guest


def test_an_automatic_guest_may_grow_into_all_that_was_given_back():
    lab, _, guest = lab_with_guest(auto_mem=True)
    assert lab.running[guest].reserved_mib < 3 * G
    assert allowances(lab.cards[0], list(lab.running.values())) == {guest: CAPACITY - G}


def test_a_guest_that_has_grown_is_not_stopped_for_a_job_that_wakes_only_to_end():
    lab, long, guest = lab_with_guest(auto_mem=True)
    lab.observe(guest, used_mib={0: 8 * G}, need_mib=8 * G, capped={0: 1})
    lab.observe(long, used_mib={0: G}, pause=None, stopping=True)
    assert not overuses(lab.cards, list(lab.running.values()), {})


def test_a_job_is_not_woken_beside_its_guest_while_the_driver_lists_no_cards():
    lab, long, guest = lab_with_guest(mem_mib=9 * G)
    lab.cards = []
    lab.step()
    assert not lab.plan.resumes
    lab.end(guest)
    lab.step()
    assert lab.plan.resumes == [long]


def test_an_automatic_job_keeps_its_size_while_the_driver_lists_no_cards():
    lab = Lab(gpus=1)
    job = lab.start(command="train.py", auto_mem=True).job
    lab.remember("train.py", need_mib=2 * G, early_need_mib=2 * G)
    lab.observe(job, need_mib=2 * G, early_need_mib=2 * G, warm=True)
    lab.cards = []
    lab.step()
    assert not lab.plan.sizes
