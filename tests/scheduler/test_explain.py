from typing import Any

import pytest

from gpuq.scheduler.explain import explain
from gpuq.scheduler.plan import finished_round

from .lab import HOUR, MINUTE, G, Lab, card, outsider


@pytest.mark.parametrize(
    ("asked", "reason", "instead"),
    [
        ({"mem_mib": 8 * G, "gpu_ids": (0, 1)}, "needs 8G; the most free is 4.9G", "--mem 4.5G"),
        ({"gpu_ids": (0,)}, "needs a whole GPU; none is free", "--mem 2.5G"),
        ({"gpus": 2}, "needs 2 whole GPUs; 1 is free", "--mem 4.5G"),
        ({"gpus": 3, "mem_mib": 4 * G}, "needs 4G on 3 GPUs; 2 have it", "--mem 2.5G"),
        ({"auto_mem": True, "gpu_ids": (0,)}, "needs 5.5G; the most free is 2.9G", "--mem 2.5G"),
        ({"ram_mib": 32 * G}, "needs 32G of RAM; 24G is free", "--ram 24G"),
        ({"gpus": 4, "mem_mib": G}, "GPU 3: drained: new fan", "--gpus 3"),
        ({"gpus": 0}, "limit of 1 CPU job at once", None),
        ({"user": "bob", "mem_mib": 8 * G}, "quota of 2 GPUs at once", "--mem 4.5G"),
        ({"sweep": 9, "max_running": 1}, "its sweep is at --max-running 1", None),
    ],
)
def test_each_wait_has_its_reason_and_its_way_out(asked: dict[str, Any], reason: str, instead: str) -> None:
    lab = Lab(cpu_jobs=1, user_quotas={"bob": {"gpus": 2}})
    lab.cards[3] = card(3, unavailable="drained: new fan")
    lab.occupy(0, mem_mib=8 * G, ram_mib=40 * G)
    lab.occupy(1, mem_mib=6 * G)
    lab.start(gpus=0, sweep=9)
    explanation = lab.explain(lab.submit(**asked))
    assert (explanation.reason, explanation.instead) == (reason, instead)


def test_an_outsider_is_named() -> None:
    lab = Lab(gpus=1)
    lab.cards = [card(0, outsiders=outsider(7 * G))]
    explanation = lab.explain(lab.submit(mem_mib=8 * G))
    assert explanation.reason == "eve's python holds 7G of GPU 0"
    assert explanation.holders == ("GPU 0: 3.9G free; eve's python (pid 77) holds 7G outside the queue",)


def test_kept_cards_name_their_job_and_the_time_that_would_pass() -> None:
    lab = Lab(gpus=2)
    lab.occupy(0, time_s=HOUR)
    big = lab.submit("ann", gpus=2)
    explanation = lab.explain(lab.submit("cat", time_s=2 * HOUR))
    assert explanation.reason == f"GPUs 0,1 are kept for job {big}"
    assert explanation.holders == (
        f"GPU 0: 0M free; bob's job 1 holds all for about 1h; kept for job {big}",
        f"GPU 1: 10.9G free; kept for job {big}",
    )
    assert explanation.instead == "--time 54m"
    assert lab.start("cat", time_s=54 * MINUTE).gpus == (1,)


def test_starts_are_estimated_as_far_as_there_is_a_basis() -> None:
    lab = Lab(gpus=1)
    lab.occupy(0, time_s=HOUR)
    lab.remember("train.py", seconds=10 * MINUTE)
    ids = [lab.submit(command="train.py"), lab.submit(), lab.submit()]
    lab.wait(MINUTE)
    assert [lab.explain(job).starts_at for job in ids] == [HOUR, HOUR + 10 * MINUTE, None]
    assert len(lab.backlog) == 3


def test_a_job_that_has_outrun_its_kind_gives_no_estimate() -> None:
    lab = Lab(gpus=1)
    lab.remember("train.py", seconds=HOUR)
    lab.start(command="train.py")
    job = lab.submit()
    assert lab.explain(job).starts_at == HOUR
    lab.wait(2 * HOUR)
    assert lab.explain(job).starts_at is None


def test_a_job_that_would_fit_names_the_sibling_that_it_follows() -> None:
    lab = Lab(gpus=1)
    lab.occupy(0, mem_mib=6 * G)
    lab.remember("train.py large", need_mib=6000)
    lab.remember("train.py small", need_mib=1000)
    lab.submit(gpus=2)
    large = lab.submit(command="train.py large", auto_mem=True)
    small = lab.submit(command="train.py small", auto_mem=True)
    assert not lab.step()
    assert lab.explain(small).reason == f"behind its owner's job {large}"


def test_only_jobs_in_the_backlog_are_explained() -> None:
    lab = Lab()
    job = lab.submit()
    explanations = explain(finished_round(lab.snapshot(), lab.now), [job, 99], detail=False)
    assert {job_id: found.reason for job_id, found in explanations.items()} == {job: "starting"}
