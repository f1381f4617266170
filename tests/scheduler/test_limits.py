from typing import Any

import pytest

from gpuq.models.request import Resources
from gpuq.scheduler.admission import refusal, time_limit

from .lab import DAY, HOUR, G, Lab

QUOTAS = {
    "user_quotas": {"*": {"gpus": 1, "longest": "1d"}, "prof": {"gpus": 4}},
    "group_quotas": {"staff": {"gpus": 3, "longest": "7d"}, "students": {"gpus": 2, "longest": "2d"}},
}


@pytest.mark.parametrize(
    ("user", "groups", "cards"),
    [
        ("ann", (), 1),
        ("ann", ("students",), 2),
        ("ann", ("students", "staff"), 3),
        ("prof", ("students",), 4),
    ],
)
def test_a_quota_bounds_the_cards_in_use(user: str, groups: tuple[str, ...], cards: int) -> None:
    lab = Lab(gpus=5, **QUOTAS)
    for _ in range(5):
        lab.submit(user, groups=groups)
    assert len(lab.step()) == cards


def test_at_quota_jobs_share_the_cards_that_their_owner_is_on() -> None:
    lab = Lab(**QUOTAS)
    lab.start(mem_mib=3 * G)
    start = lab.start(mem_mib=3 * G)
    assert start.gpus == (0,)
    assert start.why == "GPUs 1,2,3 had more room but would have taken its owner over quota"


def test_a_job_at_quota_keeps_nothing_from_others() -> None:
    lab = Lab(gpus=2, **QUOTAS)
    lab.start("ann")
    lab.submit("ann", front=True)
    assert lab.start("bob").gpus == (1,)


def test_cpu_jobs_start_on_a_full_box_up_to_their_bound() -> None:
    for rules, bound in [({}, 2), ({"cpu_jobs": 3}, 3)]:
        lab = Lab(**rules)
        lab.start(gpus=4)
        for _ in range(5):
            lab.submit(gpus=0)
        assert [(start.gpus, start.reserved_mib) for start in lab.step().values()] == [((), None)] * bound


def test_ram_counts_what_is_declared_or_used_if_that_is_more() -> None:
    lab = Lab()
    lab.observe(lab.start(ram_mib=8 * G).job, ram_mib=30 * G)
    first, _ = lab.submit(ram_mib=20 * G), lab.submit(ram_mib=20 * G)
    assert list(lab.step()) == [first]


def test_a_full_sweep_holds_back_only_its_own_members() -> None:
    lab = Lab()
    members = [lab.submit(command="train.py", sweep=9, max_running=2) for _ in range(4)]
    other = lab.submit(command="train.py")
    assert list(lab.step()) == [*members[:2], other]


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ({"gpus": 5}, "the most that fits is --gpus 4"),
        ({"mem_mib": 11 * G}, "ask for --mem 10.9G"),
        ({"ram_mib": 99 * G}, "the most that fits is 64G"),
        ({"gpu_ids": (7,)}, "no GPU 7"),
        ({"gpu_type": "A100"}, "GTX 1080 Ti"),
        ({"gpus": 2, "gpu_ids": (1,)}, "the most that fits is --gpus 1"),
        ({"gpus": 2}, "at most --gpus 1"),
        ({"time_s": 2 * DAY}, "at most --time 1d"),
    ],
)
def test_what_can_never_run_is_refused_with_what_would(asked: dict[str, Any], advice: str) -> None:
    lab = Lab(**QUOTAS)
    assert advice in (refusal(Resources(**asked), "ann", (), lab.cards, lab.rules, 64 * G) or "")


def test_the_largest_request_that_fits_is_admitted() -> None:
    lab = Lab()
    assert refusal(Resources(gpus=4, mem_mib=11172), "ann", (), lab.cards, lab.rules, 64 * G) is None


def test_a_time_limit_is_the_jobs_own_or_the_default_within_quota() -> None:
    rules = Lab(default_time="3d", **QUOTAS).rules
    assert time_limit(Resources(time_s=HOUR), "ann", (), rules) == HOUR
    assert time_limit(Resources(), "ann", (), rules) == DAY
    assert time_limit(Resources(), "prof", (), rules) == 3 * DAY
    assert time_limit(Resources(), "ann", (), Lab().rules) is None


def test_tiny_jobs_cannot_crowd_a_card_without_end() -> None:
    lab = Lab(gpus=1)
    for _ in range(100):
        lab.submit(mem_mib=8)
    assert len(lab.step()) == 32 and not lab.step()
