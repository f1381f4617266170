from dataclasses import replace

from gpuq.scheduler.overuse import crowded_by, overuses

from .lab import G, Lab, card, outsider


def sharing(*jobs: tuple[int, int | None]) -> Lab:
    """Jobs on GPU 0, each as the GiB that it reserved and that it uses."""
    lab = Lab(gpus=2)
    for job_id, used in [(lab.occupy(0, mem_mib=reserved * G), used) for reserved, used in jobs]:
        lab.observe(job_id, used_mib={} if used is None else {0: used * G})
    return lab


def stopped(lab: Lab) -> list[tuple[int, tuple[int, ...]]]:
    return [(found.job, found.victims) for found in overuses(lab.cards, list(lab.running.values()))]


def blame(lab: Lab, job_id: int) -> str | None:
    return crowded_by(lab.running[job_id], lab.cards, list(lab.running.values()), 10)


def test_a_job_may_overrun_while_there_is_room() -> None:
    assert stopped(sharing((2, 5), (5, 1))) == []


def test_an_automatic_job_that_grows_into_what_it_gave_up_is_stopped() -> None:
    lab = Lab()
    grown = lab.occupy(0, auto_mem=True)
    lab.observe(grown, used_mib={0: 3 * G}, warm_peak_mib=3 * G)
    later = lab.occupy(0, mem_mib=5 * G)
    lab.observe(later, used_mib={0: G})
    lab.observe(grown, used_mib={0: 5 * G}, warm_peak_mib=None)
    assert stopped(lab) == []
    lab.observe(grown, used_mib={0: 8 * G})
    assert stopped(lab) == [(grown, (later,))]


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
    assert blame(sharing((2, 8), (5, 1)), 2) == "bob's job 1 held 8G of GPU 0"
    assert blame(sharing((2, 5), (5, 1)), 2) is None


def test_an_outside_process_is_blamed_but_a_mere_reservation_is_not() -> None:
    lab = sharing((5, 1))
    (process,) = outsider(7 * G)
    lab.cards[0] = card(0, outsiders=(process,))
    assert blame(lab, 1) == "eve's python (pid 77, outside the queue) held 7G of GPU 0"
    lab.cards[0] = card(0, outsiders=(replace(process, pid=None),))
    assert blame(lab, 1) is None
