"""How the processes of one job divide its reservation on a GPU."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpuq.caps.hook.budget import SETTLE_S, Budget, Process


def test_one_process_gets_what_its_context_leaves_and_gives_back_the_rest():
    assert Budget(5000).decide(Process(context=300, need=1000, pool=2000), [], 0) == (4700, False)
    assert Budget(5000).decide(Process(context=1300, need=1000, pool=4500), [], 0) == (3700, True)


def test_a_stray_context_is_taken_off_and_gets_no_share():
    assert Budget(5000).decide(Process(500, 1000, 1000), [Process(800, 0, 0)], 0) == (3700, False)


def test_a_tiny_reservation_keeps_half():
    assert Budget(1000).decide(Process(1300, 10, 20), [], 0) == (500, False)


def test_an_idle_siblings_cache_costs_a_busy_process_nothing():
    budget, busy = Budget(7000), Process(500, 4000, 4000)
    assert budget.decide(busy, [Process(500, 4000, 4000)], 0)[0] == 6000
    assert budget.decide(busy, [Process(500, 4000, 100)], 2 * SETTLE_S) == (6000, False)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(200, 900), st.integers(1, 3000)), min_size=1, max_size=4))
def test_caches_that_keep_filling_settle_within_the_reservation_and_above_each_need(sizes):
    reserved, room = 8000, 8000 - sum(context for context, _ in sizes)
    budgets, processes = [Budget(reserved) for _ in sizes], [Process(context, need, room) for context, need in sizes]
    for second in range(8):
        for place, budget in enumerate(budgets):
            limit, _ = budget.decide(processes[place], processes[:place] + processes[place + 1 :], second)
            processes[place] = processes[place]._replace(pool=limit)
    assert sum(process.context + process.pool for process in processes) <= reserved
    if sum(process.need for process in processes) <= room:
        assert all(process.pool >= process.need for process in processes)
