from typing import Any

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from gpuq.scheduler.admission import gpu_quota, refusal, suits
from gpuq.scheduler.backlog import Backlog
from gpuq.scheduler.capacity import held_mib
from gpuq.scheduler.explain import explain
from gpuq.scheduler.plan import finished_round, plan

from .lab import DAY, HOUR, G, Lab, card, outsider

# Shrinking histories this long takes a minute.
seeded = settings(phases=[Phase.generate], max_examples=250)

memory = st.sampled_from([{}, {"auto_mem": True}, *({"mem_mib": gib * G} for gib in (1, 2, 3, 5, 8, 10))])
requests = st.builds(
    lambda memory, sweep, **fields: memory | sweep | fields,
    memory,
    st.sampled_from([{}, {}, {"sweep": 900, "max_running": 2}]),
    user=st.sampled_from(["ann", "bob", "cat"]),
    command=st.sampled_from([None, "train.py 1", "train.py 2", "eval.py"]),
    gpus=st.sampled_from([1, 1, 1, 2, 4, 0]),
    ram_mib=st.sampled_from([None, None, 10 * G, 40 * G]),
    time_s=st.sampled_from([None, None, 60, HOUR, DAY]),
    gpu_ids=st.sampled_from([None, None, None, (0, 1), (3,)]),
    priority=st.sampled_from([0, 0, 1]),
    front=st.sampled_from([False] * 7 + [True]),
)
# Each is some submissions, a wait, and which of the running jobs then ends.
events = st.lists(
    st.tuples(st.lists(requests, max_size=4), st.sampled_from([0, 30, HOUR, 2 * DAY]), st.integers(0, 11)),
    min_size=3,
    max_size=10,
)
Events = list[tuple[list[dict[str, Any]], int, int]]
kinds_of_card = [{}, {}, {"capacity_mib": 24 * G}, {"one_process": True}, {"outsiders": outsider(300)}]
awkward_cards = [*kinds_of_card, {"outsiders": outsider(7 * G, util=95)}, {"unavailable": "drained"}]


def labs(kinds: list[Any]) -> st.SearchStrategy[Lab]:
    def build(cards: list[dict[str, Any]], quota: int | None) -> Lab:
        lab = Lab(user_quotas={"ann": {"gpus": quota}})
        lab.cards = [card(index, **changes) for index, changes in enumerate(cards)]
        lab.remember("train.py 1", need_mib=2500, util=70)
        return lab

    cards = st.lists(st.sampled_from(kinds), min_size=4, max_size=4)
    return st.builds(build, cards, st.sampled_from([None, 1, 2]))


def submit_admissible(lab: Lab, batch: list[dict[str, Any]]) -> list[int]:
    admitted = []
    for request in batch:
        job = lab.backlog[lab.submit(**request)]
        if refusal(job.resources, job.user, (), lab.cards, lab.rules, 64 * G):
            lab.backlog.remove(job.id)
        else:
            admitted.append(job.id)
    return admitted


def move_on(lab: Lab, seconds: int, choice: int) -> None:
    lab.wait(seconds)
    if lab.running:
        lab.end(list(lab.running)[choice % len(lab.running)])


@seeded
@given(labs(awkward_cards), events)
def test_nothing_is_overbooked_and_every_limit_is_kept(lab: Lab, history: Events) -> None:
    for batch, seconds, choice in history:
        submit_admissible(lab, batch)
        assert all(start.why for start in lab.step().values())
        jobs = lab.running.values()
        for gpu in lab.cards:
            here = [job for job in jobs if gpu.index in job.gpus]
            assert all(suits(job.resources, gpu) and not gpu.unavailable for job in here)
            if gpu.one_process or any(job.reserved_mib is None for job in here):
                assert len(here) <= 1
            else:
                taken = sum(held_mib(job, gpu) for job in here) + sum(other.mib for other in gpu.outsiders)
                assert taken <= gpu.capacity_mib
        assert all(len(set(job.gpus)) == job.resources.gpus for job in jobs)
        anns = {gpu for job in jobs if job.user == "ann" for gpu in job.gpus}
        assert len(anns) <= gpu_quota("ann", (), lab.rules)
        assert sum(job.resources.ram_mib or 0 for job in jobs) <= 64 * G
        assert sum(not job.gpus for job in jobs) <= 2
        assert sum(job.sweep is not None for job in jobs) <= 2
        move_on(lab, seconds, choice)


@seeded
@given(labs(kinds_of_card), events, st.lists(requests, min_size=1, max_size=3))
def test_every_job_starts_though_more_keep_coming(lab: Lab, history: Events, stream: list[Any]) -> None:
    awaited = set()
    for batch, seconds, choice in history:
        awaited.update(submit_admissible(lab, batch))
        awaited -= lab.step().keys()
        move_on(lab, seconds, choice)
    # A higher priority may pass for ever, and no sweep is endless.
    stream = [request | {"priority": 0, "front": False, "sweep": None, "max_running": None} for request in stream]
    for _ in range(3000):
        if not awaited:
            break
        if len(lab.backlog) < len(awaited) + 6:
            submit_admissible(lab, stream)
        awaited -= lab.step().keys()
        move_on(lab, 6 * HOUR, 0)
    assert not awaited, [(lab.backlog[job], lab.explain(job)) for job in awaited]


@seeded
@given(labs(awkward_cards), events)
def test_the_same_snapshot_gives_the_same_plan_and_explanations_agree(lab: Lab, history: Events) -> None:
    ids: list[int] = []
    for batch, seconds, choice in history:
        ids = [job_id for job_id in ids + submit_admissible(lab, batch) if lab.backlog.get(job_id)]
        first = plan(lab.snapshot(), lab.now).starts
        explanations = explain(finished_round(lab.snapshot(), lab.now), ids, detail=True)
        assert {job for job in ids if explanations[job].reason == "starting"} == {start.job for start in first}
        assert all(0 < len(explanations[job].reason) <= 44 for job in ids)
        jobs, lab.backlog = [lab.backlog[job_id] for job_id in ids], Backlog()
        for job in reversed(jobs):
            lab.backlog.add(job)
        assert list(lab.step().values()) == first
        move_on(lab, seconds, choice)
