from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.explain import blocking_notices
from gpuq.scheduler.fit import fit
from gpuq.scheduler.plan import finished_round
from gpuq.scheduler.snapshot import Booking, Pause

from .lab import CAPACITY, DAY, HOUR, MINUTE, G, Lab, card, outsider
from .test_properties import seeded, submit_admissible


def training(lab: Lab, gpu: int = 0, resting_mib: int = G, **fields: Any) -> int:
    job = lab.occupy(gpu, **fields)
    lab.observe(job, resting_mib=resting_mib)
    return job


@pytest.mark.parametrize("long", [{}, {"mem_mib": 9 * G}])
@pytest.mark.parametrize("short", [{}, {"mem_mib": 8 * G}, {"auto_mem": True}])
def test_a_long_job_pauses_for_a_short_one_and_goes_on_after_it(long: dict, short: dict) -> None:
    lab = Lab(gpus=1)
    host, guest = training(lab, **long), lab.submit(time_s=5 * MINUTE, **short)
    assert not lab.step()
    assert lab.plan.pauses == {host: guest}
    assert lab.explain(guest).reason == f"needs job {host} to pause first"
    assert list(lab.settle()) == [guest]
    lab.submit("cat", mem_mib=G)
    assert not lab.step()
    assert lab.running[host].pause
    lab.end(guest)
    lab.step()
    assert lab.plan.resumes == [host]


def test_only_memory_that_was_seen_to_be_freed_is_lent() -> None:
    lab = Lab(gpus=1)
    host = training(lab, mem_mib=9 * G)
    lab.submit(time_s=MINUTE, mem_mib=8 * G)
    lab.step()
    lab.observe(host, resting_mib=5 * G)
    assert not lab.settle()
    assert lab.plan.resumes == [host]


def test_the_fewest_jobs_pause() -> None:
    lab = Lab(gpus=2)
    for _ in range(3):
        training(lab, 0, mem_mib=3500)
    large = training(lab, 1, mem_mib=7 * G)
    training(lab, 1, mem_mib=3 * G)
    lab.submit(time_s=MINUTE, mem_mib=6 * G)
    lab.step()
    assert list(lab.plan.pauses) == [large]


def test_a_short_job_that_waits_is_told_why_nothing_pauses_and_which_size_would_start() -> None:
    lab = Lab(gpus=3)
    training(lab, 0, resting_mib=2 * G)
    lab.occupy(1, no_pause=True)
    lab.occupy(2)
    explanation = lab.explain(lab.submit(time_s=5 * MINUTE, mem_mib=10 * G))
    assert explanation.holders == (
        "GPU 0: 0M free; bob's job 1 holds all, and would keep 2G if paused; kept for job 4",
        "GPU 1: 0M free; bob's job 2 holds all, and has --no-pause",
        "GPU 2: 0M free; bob's job 3 holds all, and cannot pause now",
    )
    assert explanation.instead == "--mem 8.5G"


def test_a_job_is_told_which_time_would_start_it() -> None:
    lab = Lab(gpus=1)
    host, job = training(lab), lab.submit(mem_mib=G)
    assert lab.explain(job).instead == "--time 1h"
    lab.observe(host, paused_s=40 * MINUTE)
    assert lab.explain(job).instead == "--time 10m"


def test_a_guest_that_outstays_a_guess_is_queued_again_and_its_innocent_neighbour_is_not() -> None:
    lab = Lab(gpus=1)
    lab.remember("test.py", seconds=MINUTE)
    host = training(lab, mem_mib=8 * G)
    lab.start(command="test.py", mem_mib=2 * G)
    lab.wait(1)
    guest = lab.submit(command="test.py", mem_mib=6 * G)
    lab.step()
    assert list(lab.settle()) == [guest]
    lab.wait(HOUR + 1)
    lab.step()
    assert list(lab.plan.preemptions) == [guest]
    lab.settle()
    assert lab.plan.resumes == [host]


@pytest.mark.parametrize(("taken_mib", "wakes"), [(4 * G, True), (6 * G, False)])
def test_beside_an_outsider_a_job_wakes_only_if_its_peak_fits(taken_mib: int, wakes: bool) -> None:
    lab = Lab(gpus=1)
    host = training(lab)
    lab.observe(host, peak_mib=6 * G, pause=Pause(for_job=9, held_mib={0: G}))
    lab.cards[0] = card(0, outsiders=outsider(taken_mib))
    lab.step()
    assert bool(lab.plan.resumes) is wakes


def test_chopped_work_gets_no_more_than_a_fair_share() -> None:
    lab = Lab(gpus=1)
    used = {"ann": 0, "bob": 0}
    for _ in range(600):
        for user, time_s in [("ann", HOUR), ("bob", 4 * HOUR)]:
            if user not in lab.backlog.users():
                lab.submit(user, time_s=time_s)
        (job,) = lab.step()
        running = lab.running[job]
        used[running.user] += running.resources.time_s
        lab.wait(running.resources.time_s)
        lab.end(job)
    assert used["ann"] <= 1.15 * used["bob"]


def test_a_preemptible_job_uses_kept_cards_beyond_its_quota_until_they_are_needed() -> None:
    lab = Lab(gpus=3, user_quotas={"cat": {"gpus": 1}})
    blocker, large = lab.occupy(0, time_s=HOUR), lab.submit(gpus=3)
    filler = lab.start("cat", gpus=2, preemptible=True).job
    lab.step()
    assert not lab.plan.preemptions
    lab.end(blocker)
    lab.submit("cat", preemptible=True)
    assert not lab.step()
    assert list(lab.plan.preemptions) == [filler]
    assert list(lab.settle()) == [large]


@pytest.mark.parametrize(("holds", "needs"), [({"ram_mib": 60 * G}, {"ram_mib": 8 * G}), ({"gpus": 0}, {"gpus": 0})])
def test_ram_and_cpu_slots_are_taken_back_too(holds: dict, needs: dict) -> None:
    lab = Lab(cpu_jobs=1)
    lab.start("cat", preemptible=True, **holds)
    job = lab.submit(**needs)
    assert not lab.step()
    assert list(lab.settle()) == [job]


def test_a_forgotten_notebook_keeps_no_card_idle_and_its_owner_is_told() -> None:
    lab = Lab()
    notebook = lab.occupy(0, mem_mib=G)
    lab.wait(HOUR)
    lab.submit(gpus=4)
    for _ in range(30):
        lab.wait(DAY)
        lab.end(lab.start("cat").job)
    (notice,) = blocking_notices(finished_round(lab.snapshot(), lab.now), "bob")
    assert notice.startswith(f"Your job {notebook} has no time limit, and keeps ann's job 2 waiting")
    assert not blocking_notices(finished_round(lab.snapshot(), lab.now), "cat")


@pytest.mark.parametrize("pausable", [True, False])
def test_cards_kept_for_a_short_job_are_filled_with_what_can_pause(pausable: bool) -> None:
    lab = Lab(gpus=2)
    lab.remember("train.py", "cat", seconds=DAY, pausable=pausable)
    lab.occupy(0, time_s=5 * HOUR)
    lab.submit(gpus=2, time_s=MINUTE)
    lab.submit("cat", "train.py")
    assert bool(lab.step()) is pausable


def test_check_does_not_call_kept_cards_free() -> None:
    lab = Lab()
    lab.occupy(0, time_s=MINUTE)
    large = lab.submit(gpus=4)
    found = fit(lab.backlog[large].resources.but(gpus=1), "cat", (), lab.snapshot(), lab.now, None)
    assert (found.fits, found.message) == (False, f"Not now: GPUs 0,1,2,3 are kept for job {large}.")


@pytest.mark.parametrize(
    ("begins_in", "asked", "starts"),
    [
        (0, {"user": "bob"}, True),
        (0, {}, False),
        (0, {"time_s": HOUR}, True),
        (0, {"preemptible": True}, True),
        (20 * MINUTE, {"time_s": HOUR}, False),
        (20 * MINUTE, {"time_s": 10 * MINUTE}, True),
        (5 * HOUR, {"time_s": 4 * HOUR}, True),
        (5 * HOUR, {}, False),
        (3 * DAY, {}, True),
        (3 * DAY, {"time_s": 4 * DAY}, False),
    ],
)
def test_who_may_use_a_booked_card(begins_in: int, asked: dict, starts: bool) -> None:
    lab = Lab(gpus=1)
    lab.bookings.append(Booking(id=1, user="bob", gpus=(0,), begins_at=begins_in, ends_at=begins_in + DAY))
    job = lab.submit(**asked)
    assert bool(lab.step()) is starts
    assert starts or "booked by bob" in lab.explain(job).reason


requests = st.builds(
    lambda memory, kind, **fields: memory | kind | fields,
    st.sampled_from([{}, {"auto_mem": True}, *({"mem_mib": gib * G} for gib in (2, 3, 5, 8))]),
    st.sampled_from([{}, {}, {"time_s": 10 * MINUTE}, {"time_s": HOUR}, {"preemptible": True}, {"command": "test.py"}]),
    user=st.sampled_from(["ann", "bob"]),
    gpus=st.sampled_from([1, 1, 2]),
)


@seeded
@given(st.lists(st.lists(requests, max_size=3), min_size=4, max_size=14))
def test_memory_is_never_overbooked_and_no_job_is_paused_past_its_share(history: list[list[dict]]) -> None:
    lab = Lab(gpus=2)
    for batch in history + [[]] * 16:
        for user in ("ann", "bob"):
            lab.remember("test.py", user, seconds=MINUTE)
        submit_admissible(lab, batch)
        for act in (lab.step, lab.settle, lab.settle):
            act()
            for gpu in lab.cards:
                here = [job for job in lab.running.values() if gpu.index in job.gpus]
                held = [held_mib(job, gpu) for job in here]
                # A guest that asked for a whole card gets what the paused jobs leave.
                alone = sum(not job.pause for job in here) == 1 and CAPACITY in held
                assert sum(held) <= CAPACITY * (1.25 if alone else 1)
        lab.wait(10 * MINUTE)
        for job in list(lab.running.values()):
            run_s = lab.now - job.started_at - job.paused_s
            assert job.paused_s <= HOUR + run_s / 4 + 10 * MINUTE
            lab.observe(job.id, resting_mib=G)
            if run_s >= (job.resources.time_s or DAY):
                lab.end(job.id)
