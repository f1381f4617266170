"""What is stored outlasts a wall clock that is wrong for a while."""

import json
import random
import time

import pytest

from gpuq.daemon.state import SLEW, SteadyClock
from gpuq.models.accounting import Report
from gpuq.models.timeline import AllocationIntervals
from gpuq.protocol import ReadIntervals, ReadReport
from gpuq.store.accounting import TIERS
from gpuq.store.attempt_queue import connect
from gpuq.store.records import ENDED, SAVED_STATE
from tests.box import GATED, until

YEAR = 365 * 86400
# Every Python process of the box reads the clock through this.
SHIFTED_CLOCK = """
import pathlib, time
real, shift = time.time, pathlib.Path(__file__).with_name("shift")
time.time = lambda: real() + float(shift.read_text())
"""


@pytest.mark.parametrize("seed", range(20))
def test_the_steady_clock_errs_in_proportion_to_how_long_the_date_was_wrong(seed):
    chance, true = random.Random(seed), 1.8e9
    clock = SteadyClock(true, true)
    for _ in range(20):
        error, began = chance.uniform(-30, 30) * YEAR, true
        for _ in range(chance.randrange(1, 20)):
            true += chance.uniform(0, 60)
            assert abs(clock.read(true + error, true) - true) <= SLEW * (true - began) + 1e-3
        true += true - began + 1
        assert clock.read(true, true) == true


def test_the_steady_clock_catches_up_with_a_date_that_stays():
    clock = SteadyClock(0, 0)
    assert clock.read(YEAR + 60, 60) < 3600
    assert clock.read(YEAR + YEAR / SLEW, YEAR / SLEW) == pytest.approx(YEAR + YEAR / SLEW)


@pytest.fixture
def box(make_box):
    # The shortest retention sets how often the daemon cleans up.
    box = make_box([11264], history={"keep_environments": "1s"})
    (box.work / "sitecustomize.py").write_text(SHIFTED_CLOCK)
    box.environment["PYTHONPATH"] = str(box.work)
    shift(box, 0)
    return box.start()


def shift(box, seconds):
    (box.work / "shift.new").write_text(str(seconds))
    (box.work / "shift.new").replace(box.work / "shift")


def wait_for_clean_up(box):
    """The daemon saves its state between clean-ups, so three saves enclose a whole one."""
    with connect(box.home) as redis:
        seen = set()
        until(lambda: seen.add(redis.get(SAVED_STATE)) or len(seen) > 3, "the daemon to clean up")
        return json.loads(redis.get(SAVED_STATE))


@pytest.mark.parametrize("restart", [False, True])
def test_history_and_fair_share_outlast_a_clock_that_is_two_years_ahead(box, restart):
    old = box.ended(box.queue(["true"])).id
    running = box.queue(GATED)
    box.when(running, lambda view: view.started_at, "to start")
    shift(box, 2 * YEAR)
    if restart:
        box.gpuq("daemon", "restart")
    box.ask(ReadReport(last_s=3600), Report)
    (box.work / "go").touch()
    box.ended(running)
    assert 0 < sum(wait_for_clean_up(box)["recent_use"].values()) < 600
    shift(box, 0)

    with connect(box.home) as redis:
        keys = [ENDED, *(tier.key for tier in TIERS), "rq:finished:run"]
        until(lambda: not any(redis.zcount(key, time.time() + YEAR, "+inf") for key in keys), "dates to be corrected")
    box.gpuq("daemon", "restart")
    assert box.show(old).state == "succeeded"
    total = box.ask(ReadReport(last_s=3600), Report).total
    assert total.succeeded == 2 and total.reserved_gpu_hours < 0.1
    intervals = box.ask(ReadIntervals(last_s=3600), AllocationIntervals).intervals
    assert sum(interval.jobs for interval in intervals) == 2


def test_a_job_that_ends_while_the_clock_is_behind_is_kept(box):
    box.ended(box.queue(["true"]))
    shift(box, -2 * YEAR)
    job = box.ended(box.queue(["true"])).id
    shift(box, 0)
    wait_for_clean_up(box)
    assert box.show(job).state == "succeeded"
    assert box.ask(ReadReport(last_s=YEAR), Report).total.succeeded == 2
