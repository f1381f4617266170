from dataclasses import replace

from gpuq.models.request import Resources
from gpuq.scheduler.growth import allowances
from gpuq.scheduler.overuse import Outside, crowded_by, outside, overuses

from .lab import CAPACITY, G, Lab, card, outsider

NOBODY: Outside = {}


def sharing(*jobs: tuple[int, int | None]) -> Lab:
    """Jobs on GPU 0, each as the GiB that it reserved and that it uses."""
    lab = Lab(gpus=2)
    for job_id, used in [(lab.occupy(0, mem_mib=reserved * G), used) for reserved, used in jobs]:
        lab.observe(job_id, used_mib={} if used is None else {0: used * G})
    return lab


def stopped(lab: Lab, found: Outside = NOBODY) -> list[tuple[int, tuple[int, ...]]]:
    """`found` is what the last job found outside the queue."""
    return [
        (found.job, found.victims)
        for found in overuses(lab.cards, list(lab.running.values()), {max(lab.running): found})
    ]


def blame(lab: Lab, job_id: int, found: Outside = NOBODY) -> str | None:
    return crowded_by(lab.running[job_id], lab.cards, list(lab.running.values()), 10, found)


def test_a_job_may_overrun_while_there_is_room() -> None:
    assert stopped(sharing((2, 5), (5, 1))) == []


def automatic(*sizes_gib: int) -> Lab:
    """Automatic jobs of these sizes on GPU 0, and then one that declared 3G and has yet to use it."""
    lab = sharing(*[(gib, gib) for gib in sizes_gib], (3, 0))
    for job_id in range(1, len(sizes_gib) + 1):
        lab.observe(job_id, resources=Resources(auto_mem=True))
    return lab


def allowed(lab: Lab) -> dict[int, int]:
    return allowances(lab.cards[0], list(lab.running.values()))


def test_an_automatic_job_is_stopped_only_once_it_takes_promised_room() -> None:
    lab = automatic(2)
    lab.observe(1, used_mib={0: CAPACITY - 3 * G})
    assert stopped(lab) == []
    lab.observe(1, used_mib={0: 9 * G})
    assert stopped(lab) == [(1, (2,))]


def test_automatic_jobs_divide_the_unpromised_room_by_their_sizes() -> None:
    assert allowed(automatic(2)) == {1: CAPACITY - 3 * G}
    lab = automatic(1, 2)
    assert allowed(lab) == {1: (CAPACITY - 3 * G) // 3, 2: (CAPACITY - 3 * G) * 2 // 3}
    lab.observe(1, used_mib={0: 2 * G}, cache_mib={0: G})
    assert allowed(lab)[1] == (CAPACITY - 3 * G) // 3
    lab.observe(1, used_mib={0: G}, cache_mib={}, fixed_cap=True)
    assert allowed(lab) == {1: G, 2: CAPACITY - 4 * G}
    lab.cards[0] = card(0, outsiders=outsider(7 * G))
    assert allowed(lab) == {1: G, 2: 2 * G}


def test_a_tolerated_job_is_not_stopped_because_an_outsider_came() -> None:
    lab = sharing((4, 5), (5, 1))
    lab.cards[0] = card(0, outsiders=outsider(4 * G))
    assert stopped(lab) == []
    assert blame(lab, 2) == (
        "eve's python (pid 77, outside the queue) held 4G of GPU 0, "
        "and bob's job 1 held 5G of GPU 0 against 4G reserved"
    )


def test_an_outsider_that_the_placement_allowed_for_is_no_excuse_and_no_cause() -> None:
    lab = sharing((2, 5), (5, 1))
    lab.cards[0] = card(0, outsiders=outsider(3 * G))
    assert stopped(lab, outside(lab.cards)) == [(1, (2,))]
    assert blame(lab, 2, outside(lab.cards)) == "bob's job 1 held 5G of GPU 0 against 2G reserved"


def test_nobody_is_blamed_within_the_tolerance_or_its_allowance() -> None:
    lab = sharing((4, 4), (5, 1))
    lab.cards[0] = card(0, outsiders=outsider(3 * G))
    only_the_outsider = "eve's python (pid 77, outside the queue) held 3G of GPU 0"
    lab.observe(1, used_mib={0: 4 * G + 4})
    assert blame(lab, 2) == only_the_outsider
    lab.observe(1, used_mib={0: 5 * G}, follows_allowance=True)
    assert blame(lab, 2) == only_the_outsider


def test_a_capped_job_is_not_stopped_for_its_contexts_but_is_for_more() -> None:
    lab = sharing((5, 6), (5, 1))
    lab.cards[0] = replace(lab.cards[0], capacity_mib=10 * G)
    assert stopped(lab) == [(1, (2,))]
    lab.observe(1, capped={0: 1})
    assert stopped(lab) == []
    lab.observe(1, used_mib={0: 8 * G})
    assert stopped(lab) == [(1, (2,))]
    lab.observe(1, capped={0: 2})
    assert stopped(lab) == []


def test_the_worst_overrun_alone_is_stopped_if_that_is_enough() -> None:
    assert stopped(sharing((1, 2), (2, 6), (5, 1))) == [(2, (3,))]


def test_nobody_is_stopped_while_any_figure_is_unknown() -> None:
    assert stopped(sharing((2, 7), (5, 1), (1, None))) == []


def test_a_job_within_its_reservation_is_not_stopped_for_an_outsider() -> None:
    lab = sharing((4, 4), (5, 1))
    lab.cards[0] = card(0, outsiders=outsider(5 * G))
    assert stopped(lab) == []


def test_a_job_on_a_card_that_it_was_not_given_is_stopped() -> None:
    lab = sharing((9, 1))
    stray = lab.occupy(1)
    lab.observe(stray, used_mib={0: 4 * G, 1: 0})
    assert stopped(lab) == [(stray, (1,))]


def test_the_neighbour_that_overran_is_blamed() -> None:
    assert blame(sharing((2, 8), (5, 1)), 2) == "bob's job 1 held 8G of GPU 0 against 2G reserved"
    assert blame(sharing((2, 5), (5, 1)), 2) is None


def test_an_outside_process_is_blamed_but_a_mere_reservation_is_not() -> None:
    lab = sharing((5, 1))
    (process,) = outsider(7 * G)
    lab.cards[0] = card(0, outsiders=(process,))
    assert blame(lab, 1) == "eve's python (pid 77, outside the queue) held 7G of GPU 0"
    lab.cards[0] = card(0, outsiders=(replace(process, pid=None),))
    assert blame(lab, 1) is None
