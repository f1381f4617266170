"""Three hosts through partitions, restarts of the shared Redis and deaths, judged by their ledgers."""

import os
import random
import time
from collections import Counter

import pytest

from tests.box import CAPACITY_MIB, simjob, until
from tests.hosts.site import USER
from tests.queue.test_chaos import most_held_mib


@pytest.mark.parametrize("blows", [6, pytest.param(60, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
def test_nothing_is_lost_run_twice_or_overbooked(site, blows):
    chance = random.Random(int(os.environ.get("CHAOS_SEED", "1")))
    boxes, sweeps, died = site.run("abc", [11264] * 2), {}, set()
    for blow in range(blows):
        box = chance.choice(boxes)
        job = simjob(5000, chance.uniform(0.1, 0.8), tag=f"{blow}-{{index}}")
        options = ["--quiet", "--host", "any", "--array", "0-39", "--mem", "5G"]
        sweep = until(lambda box=box, words=[*options, *job]: box.gpuq("submit", *words, user=USER, code=None).stdout)
        sweeps[blow] = int(sweep)
        time.sleep(chance.uniform(0, 0.4))  # the pace of the blows
        victim, kind = chance.choice(boxes), ("cut", "redis", "daemon", "daemon", "redis", "power")[blow % 6]
        if kind == "cut":
            site.link(victim, up=False)
            time.sleep(chance.uniform(3, 5))
            site.link(victim, up=True)
        elif kind == "redis":
            site.kill_redis()
            site.start_redis()
        else:
            if kind == "power":
                died.add(victim.name)
                for process in victim.processes():
                    process.suspend()
            victim.kill("daemon" if kind == "daemon" else None)
            site.start(victim)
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
        views = [boxes[0].show(sweep + 1 + index) for index in range(40)]
        assert boxes[1].show(sweep).counts == Counter(view.state for view in views)
        for index, view in enumerate(views):
            succeeded = view.state == "succeeded" and f"{blow}-{index}" in finished
            assert succeeded or (view.reason == "lost" and view.host in died), view
