from typing import Any

import pytest

from .lab import DAY, HOUR, MINUTE, G, Lab, card, outsider


def lab_with_big_job_waiting(**blocker: Any) -> tuple[Lab, int]:
    lab = Lab()
    lab.occupy(0, **blocker)
    big = lab.submit("ann", gpus=4)
    lab.wait(MINUTE)
    return lab, big


def test_only_a_job_that_ends_in_time_passes() -> None:
    lab, big = lab_with_big_job_waiting(time_s=3 * HOUR)
    lab.submit("cat", time_s=4 * HOUR)
    short = lab.submit("cat", time_s=2 * HOUR)
    (start,) = lab.step().values()
    assert start.job == short
    assert start.why.endswith(f"it was expected to end before job {big} could start")


def test_learned_durations_serve_in_place_of_time_limits() -> None:
    lab = Lab()
    lab.remember("train.py", "bob", seconds=HOUR)
    lab.remember("eval.py", "cat", seconds=MINUTE)
    lab.remember("tune.py", "cat", seconds=2 * HOUR)
    lab.start("bob", "train.py")
    lab.submit("ann", gpus=4)
    lab.submit("cat", "tune.py")
    short = lab.submit("cat", "eval.py")
    assert list(lab.step()) == [short]


def test_a_time_limit_outweighs_runs_with_other_arguments() -> None:
    lab, _ = lab_with_big_job_waiting(time_s=HOUR)
    lab.remember("train.py --epochs 1", "cat", seconds=MINUTE)
    lab.submit("cat", "train.py --epochs 900", time_s=DAY)
    assert not lab.step()


def test_cards_do_not_idle_behind_a_job_that_has_run_for_days() -> None:
    lab, _ = lab_with_big_job_waiting()
    unknown = lab.submit("cat")
    assert not lab.step()
    lab.wait(2 * DAY)
    assert list(lab.step()) == [unknown]


def test_cancelling_frees_the_kept_cards_at_once() -> None:
    lab, big = lab_with_big_job_waiting()
    small = lab.submit("cat")
    assert not lab.step()
    lab.backlog.remove(big)
    assert list(lab.step()) == [small]


def test_room_that_the_waiting_job_will_not_need_is_given_out_once() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, mem_mib=10 * G)
    lab.submit("ann", gpus=2, mem_mib=6 * G)
    first, _ = lab.submit("cat", mem_mib=4 * G), lab.submit("cat", mem_mib=4 * G)
    assert list(lab.step()) == [first]
    assert not lab.step()


def test_the_cards_that_come_free_first_are_kept() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, mem_mib=3 * G, time_s=DAY)
    lab.occupy(1, mem_mib=2 * G, time_s=MINUTE)
    whole = lab.submit("ann")
    start = lab.start("cat", mem_mib=G)
    assert (start.gpus, start.why) == ((0,), f"GPU 1 had more room but was kept for job {whole}")


def test_nothing_is_kept_for_a_job_that_an_outsider_blocks() -> None:
    lab = Lab()
    lab.cards[0] = card(0, outsiders=outsider(7 * G))
    lab.submit("ann", gpus=4)
    small = lab.submit("cat")
    assert list(lab.step()) == [small]


def wait_behind_a_stream(lab: Lab, big: dict[str, Any], small: dict[str, Any], seconds: list[float]) -> float:
    """How long the big job waits, while small ones that take `seconds` in rotation never run out."""
    ends: dict[int, float] = {}
    job, submitted_at = None, 0.0
    for round_number in range(1500):
        if round_number == 10:
            job, submitted_at = lab.submit(**big), lab.now
        while len(lab.backlog) < 8:
            lab.submit(**small)
        for started in lab.step():
            if started == job:
                return lab.now - submitted_at
            ends[started] = lab.now + seconds[started % len(seconds)]
        first = min(ends, key=ends.__getitem__)
        lab.wait(ends.pop(first) - lab.now)
        lab.end(first)
    pytest.fail("the big job never started")


@pytest.mark.parametrize("user", ["ann", "bob"])
@pytest.mark.parametrize("command", [None, "train.py"])
@pytest.mark.parametrize("seconds", [[2, 3, 5], [1, 1, 1, 1, 1, 1, 40], [HOUR, 9 * HOUR]])
def test_a_big_job_starts_despite_an_endless_stream(user: str, command: str, seconds: list[float]) -> None:
    small = {"user": user, "command": command, "mem_mib": 5 * G}
    assert wait_behind_a_stream(Lab(), {"gpus": 4}, small, seconds) <= (22 if max(seconds) < HOUR else 52) * max(
        seconds
    )


def test_a_job_that_needs_much_ram_is_not_passed_for_ever() -> None:
    small = {"ram_mib": 16 * G, "mem_mib": G}
    assert wait_behind_a_stream(Lab(), {"gpus": 0, "ram_mib": 60 * G}, small, [20, 30, 50]) <= 150


def test_a_job_that_needs_the_whole_quota_is_not_passed_for_ever() -> None:
    lab = Lab(user_quotas={"ann": {"gpus": 2}})
    assert wait_behind_a_stream(lab, {"gpus": 2}, {}, [20, 30, 50]) <= 300


@pytest.mark.parametrize(("waited", "passes"), [(HOUR, True), (4 * DAY, False)])
def test_an_overdue_job_has_room_kept_though_it_is_not_first(waited: int, passes: bool) -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, time_s=5 * DAY)
    lab.occupy(1, mem_mib=G, time_s=5 * DAY)
    lab.submit("ann", gpu_ids=(0,))
    lab.submit("cat", gpu_ids=(1,))
    lab.wait(waited)
    lab.submit("cat", mem_mib=G, time_s=9 * DAY)
    assert bool(lab.step()) is passes
