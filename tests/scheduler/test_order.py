from dataclasses import replace

import pytest

from gpuq.scheduler.explain import queue_order

from .lab import DAY, HOUR, MINUTE, G, Lab, card, outsider


def test_a_test_goes_ahead_of_another_users_sweep() -> None:
    lab = Lab()
    for _ in range(500):
        lab.submit("ann", "train.py", mem_mib=8 * G)
    first, *_ = lab.step()
    test = lab.submit("bob", mem_mib=8 * G)
    lab.end(first)
    assert list(lab.step()) == [test]


def test_users_who_arrive_together_split_the_cards() -> None:
    lab = Lab()
    for user in ["ann"] * 4 + ["bob"] * 4:
        lab.submit(user)
    assert list(lab.step()) == [1, 5, 2, 6]


def test_use_outside_the_queue_counts() -> None:
    lab = Lab(gpus=2)
    lab.cards[0] = card(0, outsiders=outsider(7 * G))
    lab.wait(HOUR)
    lab.cards[0] = card(0, unavailable="drained")
    lab.submit("eve")
    later = lab.submit("ann")
    assert list(lab.step()) == [later]


def test_use_is_share_times_time_and_halves_daily() -> None:
    lab = Lab()
    job = lab.start(mem_mib=5586).job
    lab.wait(100)
    lab.end(job)
    assert lab.recent.use["ann"] == pytest.approx(50, rel=0.01)
    lab.wait(DAY)
    assert lab.recent.use["ann"] == pytest.approx(25, rel=0.01)


def test_priority_orders_only_ones_own_jobs() -> None:
    lab = Lab(gpus=2)
    lab.recent = replace(lab.recent, use={"ann": 100})
    lab.submit("ann")
    urgent, other = lab.submit("ann", priority=9), lab.submit("bob")
    assert list(lab.step()) == [other, urgent]


def test_a_job_moved_to_the_front_passes_everyone() -> None:
    lab = Lab(gpus=1)
    lab.recent = replace(lab.recent, use={"ann": DAY})
    lab.submit("bob")
    moved = lab.submit("ann", front=True)
    assert list(lab.step()) == [moved]


@pytest.mark.parametrize(("short_use", "winner"), [(2000, 2), (4000, 1)])
def test_short_jobs_go_first_until_they_alone_have_had_a_fair_share(short_use: int, winner: int) -> None:
    lab = Lab(gpus=1)
    lab.recent = replace(lab.recent, use={"ann": 1000, "bob": 5000}, short_use={"bob": short_use})
    lab.submit("ann")
    lab.submit("bob", time_s=5 * MINUTE)
    assert list(lab.step()) == [winner]


@pytest.mark.parametrize(("later_by", "winner"), [(HOUR, 2), (DAY, 1)])
def test_a_long_job_gives_way_to_its_owners_others_for_a_while(later_by: int, winner: int) -> None:
    lab = Lab(gpus=1)
    lab.remember("long.py", seconds=3 * HOUR)
    lab.submit(command="long.py")
    lab.wait(later_by)
    lab.submit()
    assert list(lab.step()) == [winner]


def test_a_generous_time_limit_costs_no_place() -> None:
    lab = Lab(gpus=1)
    first = lab.submit(time_s=3 * DAY)
    lab.submit()
    assert list(lab.step()) == [first]


def test_a_small_job_is_found_behind_many_different_large_ones() -> None:
    lab = Lab(gpus=1)
    lab.cards = [card(0, outsiders=outsider(7 * G))]
    for extra in range(200):
        lab.submit(mem_mib=8 * G + extra)
    small = lab.submit(mem_mib=G)
    assert list(lab.step()) == [small]


def test_adding_a_job_again_replaces_its_request() -> None:
    lab = Lab()
    job = lab.submit()
    lab.backlog.add(lab.backlog[job])
    lab.backlog.remove(job)
    assert (len(lab.backlog), list(lab.backlog.users())) == (0, [])


def test_the_listed_order_is_the_order_of_starting() -> None:
    lab = Lab()
    lab.recent = replace(lab.recent, use={"bob": 1.2 * HOUR})
    for user in ["ann"] * 6 + ["bob"] * 3 + ["cat"] * 3:
        lab.submit(user, mem_mib=3 * G)
    listed = [job.id for job in queue_order(lab.snapshot(), lab.now, 10)]
    assert listed == list(lab.step())[:10] != sorted(listed)


def test_cpu_places_are_shared_whatever_the_gpu_use() -> None:
    lab = Lab()
    lab.recent = replace(lab.recent, use={"bob": DAY})
    for user in ["ann", "ann", "ann", "bob"]:
        lab.submit(user, gpus=0)
    assert list(lab.step()) == [1, 4]


@pytest.mark.parametrize(
    ("days", "later_job_runs", "goes_first"),
    [(2, True, False), (4, True, True), (4, False, False), (15, False, True)],
)
def test_a_job_that_fair_share_has_failed_goes_first(days: int, later_job_runs: bool, goes_first: bool) -> None:
    lab = Lab(gpus=2)
    blocker = lab.occupy(0)
    old = lab.submit("ann", gpu_ids=(0,))
    if later_job_runs:
        lab.start("ann")
    lab.wait(days * DAY)
    lab.recent = replace(lab.recent, use={"ann": DAY})
    lab.submit("cat", gpu_ids=(0,))
    lab.end(blocker)
    assert (old in lab.step()) is goes_first


def test_a_sweep_that_has_run_for_weeks_still_lets_others_in() -> None:
    lab = Lab()
    for _ in range(9):
        lab.submit("ann", "train.py")
    first, *_ = lab.step()
    lab.wait(30 * DAY)
    test = lab.submit("bob")
    lab.end(first)
    assert list(lab.step()) == [test]


@pytest.mark.parametrize(("known", "later_by", "winner"), [(True, 5, 2), (True, HOUR, 1), (False, 5, 1)])
def test_the_largest_of_a_batch_goes_first(known: bool, later_by: int, winner: int) -> None:
    lab = Lab(gpus=1)
    if known:
        lab.remember("train.py")
    lab.submit(command="train.py small", mem_mib=6 * G)
    lab.wait(later_by)
    lab.submit(command="train.py large", mem_mib=8 * G)
    assert list(lab.step()) == [winner]
