from collections import Counter

from .lab import G, Lab, card, outsider


def test_ten_8g_jobs_start_four_on_four_cards() -> None:
    lab = Lab()
    ids = [lab.submit(mem_mib=8 * G) for _ in range(10)]
    assert {job: start.gpus for job, start in lab.step().items()} == {ids[gpu]: (gpu,) for gpu in range(4)}


def test_twelve_3g_jobs_all_run_at_once() -> None:
    lab = Lab()
    for _ in range(12):
        lab.submit(mem_mib=3 * G)
    assert Counter(start.gpus for start in lab.step().values()) == {(gpu,): 3 for gpu in range(4)}


def test_a_lone_job_takes_the_most_room() -> None:
    lab = Lab()
    lab.cards = [card(index, outsiders=outsider(mib)) for index, mib in enumerate([900, 700, 200, 500])]
    start = lab.start(mem_mib=G)
    assert (start.gpus, start.why) == ((2,), "it had the most room (10.7G)")


def test_a_job_over_its_reservation_is_counted_at_what_it_uses() -> None:
    lab = Lab(gpus=1)
    lab.observe(lab.occupy(0, mem_mib=2 * G), used_mib={0: 9 * G})
    lab.submit(mem_mib=3 * G)
    assert not lab.step()


def test_a_busy_card_is_used_only_when_no_other_fits() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, util=97, mem_mib=G)
    lab.occupy(1, util=10, mem_mib=6 * G)
    first = lab.start(mem_mib=3 * G)
    assert (first.gpus, first.why) == ((1,), "GPU 0 had more room but was 97% busy")
    assert lab.start(mem_mib=3 * G).gpus == (0,)


def test_a_job_remembered_as_heavy_goes_beside_the_lighter_one() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, util=70, mem_mib=2 * G)
    lab.occupy(1, util=10, mem_mib=5 * G)
    lab.remember("big.py", util=85)
    start = lab.start(command="big.py", mem_mib=2 * G)
    assert start.gpus == (1,)
    assert start.why == "GPU 0 had more room but would have been asked for 155% of its time"
    assert lab.start(command="new.py", mem_mib=2 * G).gpus == (0,)


def test_heavy_jobs_are_kept_apart_before_they_reach_their_cards() -> None:
    lab = Lab(gpus=2)
    lab.occupy(1, util=0, mem_mib=7 * G)
    lab.remember("big.py", util=99)
    assert [lab.start(command="big.py", mem_mib=2 * G).gpus for _ in range(2)] == [(0,), (1,)]


def test_utilisation_is_remembered_from_runs_of_a_like_size() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, util=70, mem_mib=2 * G)
    lab.occupy(1, util=0, mem_mib=5 * G)
    lab.remember("train.py small", util=10, need_mib=1800)
    lab.remember("train.py large", util=100, need_mib=4800)
    assert lab.start(command="train.py other", mem_mib=2 * G).gpus == (0,)


def test_an_empty_card_is_left_for_a_waiting_job_that_needs_it() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, mem_mib=3 * G)
    small, whole = lab.submit("ann", mem_mib=3 * G), lab.submit("cat")
    starts = lab.step()
    assert (starts[small].gpus, starts[whole].gpus) == ((0,), (1,))
    assert starts[small].why == f"GPU 1 had more room but was left empty for job {whole}"


def test_the_last_empty_card_is_spared_only_if_sharing_slows_nobody() -> None:
    for util, gpus in [(30, (1,)), (80, (2,))]:
        lab = Lab(gpus=3)
        lab.occupy(0)
        lab.occupy(1, util=30, mem_mib=3 * G)
        lab.remember("train.py", util=util)
        assert lab.start(command="train.py", mem_mib=3 * G).gpus == gpus


def test_several_gpus_are_given_all_or_none() -> None:
    lab = Lab(gpus=2)
    blocker = lab.occupy(0, mem_mib=8 * G)
    job = lab.submit(gpus=2, mem_mib=4 * G)
    assert not lab.step()
    lab.end(blocker)
    assert lab.step()[job].gpus == (0, 1)


def test_equal_cards_are_chosen_nearest_to_each_other() -> None:
    lab = Lab()
    lab.cards = [card(a, distances={b: 1 if a % 2 == b % 2 else 5 for b in range(4)}) for a in range(4)]
    assert lab.start(gpus=2).gpus == (0, 2)


def test_a_whole_card_job_minds_only_large_or_busy_outsiders() -> None:
    lab = Lab(gpus=3)
    others = [outsider(2 * G), outsider(200, util=60), outsider(300)]
    lab.cards = [card(index, outsiders=outsiders) for index, outsiders in enumerate(others)]
    lab.submit()
    lab.submit()
    assert [start.gpus for start in lab.step().values()] == [(2,)]


def test_type_and_ids_narrow_the_cards() -> None:
    lab = Lab()
    lab.cards[3] = card(3, name="RTX 3090")
    assert lab.start(gpu_type="rtx").gpus == (3,)
    assert lab.start(gpu_ids=(2, 3)).gpus == (2,)


def test_exclusive_and_unavailable_cards_are_not_shared_out() -> None:
    lab = Lab(gpus=2)
    lab.cards = [card(0, one_process=True), card(1, unavailable="drained")]
    for _ in range(3):
        lab.submit(mem_mib=G)
    assert [start.gpus for start in lab.step().values()] == [(0,)]


def test_nothing_starts_while_paused() -> None:
    lab = Lab()
    lab.paused = "the driver is being upgraded"
    job = lab.submit(gpus=0)
    assert not lab.step()
    assert lab.explain(job).reason == lab.paused
