"""Running jobs that wait for jobs which cannot start."""

import random

import pytest

from gpuq.scheduler.deadlock import deadlocked
from tests.scheduler.lab import G, Lab, card


def stuck(lab, waits, needs=None):
    return deadlocked(lab.snapshot(), lab.now, waits, lambda any_id: (needs or {}).get(any_id, ()))


@pytest.mark.parametrize("seed", range(200))
def test_the_deadlocked_jobs_are_those_that_never_end(seed):
    chance = random.Random(seed)
    lab = Lab(chance.randint(2, 4), **chance.choice([{}, {"user_quotas": {"ann": {"gpus": 2}}}]))

    def submit():
        sizes = {"gpus": chance.choice([0, 1, 1, 2]), "mem_mib": chance.choice([None, 4 * G, 8 * G])}
        return lab.submit(chance.choice(["ann", "bob"]), **(sizes if sizes["gpus"] else {"gpus": 0}))

    for job_id in [submit() for _ in range(8)]:
        lab.step()
        lab.backlog.remove(job_id)
    waits = {job_id: [submit() for _ in range(chance.randint(1, 2))] for job_id in lab.running if chance.random() < 0.8}
    predicted = stuck(lab, waits)

    # Each child is tried alone, so that room reserved for another does not hide that it fits.
    children = {child: lab.backlog[child] for each in waits.values() for child in each}
    for child in children:
        lab.backlog.remove(child)
    for _ in range(len(lab.running) + 1):
        for job_id in [job_id for job_id in lab.running if children.keys().isdisjoint(waits.get(job_id, ()))]:
            lab.end(job_id)
        for child in list(children):
            lab.backlog.add(children[child])
            if lab.step():
                lab.end(children.pop(child).id)
            lab.backlog.remove(child)
    assert predicted.keys() == lab.running.keys()
    assert all(child in children for child in predicted.values())


def test_a_drained_card_is_no_deadlock():
    lab = Lab(2)
    parent, child = lab.start(gpu_ids=(0,)).job, lab.submit(gpu_ids=(1,))
    lab.cards[1] = card(1, unavailable="drained")
    assert stuck(lab, {parent: [child]}) == {}


def test_waits_are_followed_through_sweeps_and_dependencies():
    lab = Lab(1)
    parent, member = lab.start().job, lab.submit()
    assert stuck(lab, {parent: [100]}, {100: [101], 101: [member]}) == {parent: 100}
    assert stuck(lab, {parent: [100]}, {100: [parent]}) == {parent: 100}
    assert stuck(lab, {parent: [100]}, {100: [101]}) == {}
