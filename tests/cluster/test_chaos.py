"""Three hosts through partitions, restarts of the shared Redis and deaths, judged by their ledgers."""

import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.box import CAPACITY_MIB, simjob, until
from tests.cluster.site import OTHER_USER, USER
from tests.queue.crowd import Crowd
from tests.queue.test_chaos import most_held_mib

SLOW = [pytest.mark.slow, pytest.mark.timeout(3600)]
ALL_KINDS = ["cut", "redis", "daemon", "daemon", "redis", "power"]


def strike(site, victim, kind, chance):
    """Returns the host and the times of the power cut, if it was one."""
    began = time.time()
    if kind == "cut":
        site.link(victim, up=False)
        time.sleep(chance.uniform(3, 5))
        site.link(victim, up=True)
    elif kind == "redis":
        site.kill_redis()
        site.start_redis()
    else:
        victim.kill("daemon") if kind == "daemon" else site.cut_power(victim)
        site.start(victim)
    return [(victim.name, began, time.time())] if kind == "power" else []


@pytest.mark.parametrize(
    ("blows", "size"),
    [
        pytest.param(["daemon", "redis", "power"], 12, id="short"),
        pytest.param(ALL_KINDS * 10, 40, id="long", marks=SLOW),
    ],
)
def test_nothing_is_lost_run_twice_or_overbooked(site, blows, size):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "1")))
    boxes, sweeps, outages = site.run("abc", [11264] * 2), {}, []
    for blow, kind in enumerate(blows):
        box = chance.choice(boxes)
        job = simjob(5000, chance.uniform(0.1, 0.8), tag=f"{blow}-{{index}}")
        options = ["--quiet", "--host", "any", "--array", f"0-{size - 1}", "--mem", "5G"]
        sweep = until(lambda box=box, words=[*options, *job]: box.gpuq("submit", *words, user=USER, code=None).stdout)
        sweeps[blow] = int(sweep)
        time.sleep(chance.uniform(0, 0.4))  # the pace of the blows
        outages += strike(site, chance.choice(boxes), kind, chance)
    for sweep in sweeps.values():
        boxes[0].gpuq("wait", sweep, code=None)
    until(lambda: not any(box.status().counts for box in boxes), "every queue to empty")

    ledger = site.ledger()
    starts = Counter(line["tag"] for line in ledger if line["event"] == "start")
    assert max(starts.values()) == 1 and not [line for line in ledger if line["event"] == "oom"]
    finished = {line["tag"] for line in ledger if line["event"] == "end"}
    for box in boxes:
        assert most_held_mib([line for line in box.ledger() if line["tag"] in finished]) <= CAPACITY_MIB
    for blow, sweep in sweeps.items():
        views = [boxes[0].show(sweep + 1 + index) for index in range(size)]
        assert boxes[1].show(sweep).counts == Counter(view.state for view in views)
        for index, view in enumerate(views):
            succeeded = view.state == "succeeded" and f"{blow}-{index}" in finished
            assert succeeded or (was_killed(view) and any(fell_in(view, view.host, *outage) for outage in outages)), (
                repr(view)
            )


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_job_is_lost_or_left_paused_while_room_is_lent_and_taken_back(site):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "1")))
    boxes, outages = site.run("ab", [11264] * 2), []
    crowd = Crowd(boxes, (USER, OTHER_USER), chance)
    for kind in ALL_KINDS * 4:
        crowd.act(chance.randint(10, 40))
        outages += strike(site, chance.choice(boxes), kind, chance)
    crowd.leave()
    crowd.check(lambda view, attempt: any(fell_in(attempt, view.host, *outage) for outage in outages))
    print(f"{len(crowd.acknowledged)} jobs: {crowd.events()}")
    assert all(crowd.events().values())


def was_killed(view):
    """The processes do not all die in one instant, so a worker may live to see its job's signal."""
    return view.reason == "lost" or view.exit_code in (128 + signal.SIGKILL, 128 + signal.SIGHUP)


def fell_in(attempt, host, victim, began, ended):
    return host == victim and attempt.started_at < ended and attempt.ended_at > began
