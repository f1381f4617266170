"""Whoever waits, or reaches for the wrong command, is told the way to a pause."""

import re

from tests.box import DEADLINE_S, GPUQ, until
from tests.pausing.jobs import training


def test_a_waiting_job_is_told_its_time_limit_and_a_running_one_how_to_pause(make_box):
    box = make_box([11264]).start()
    long = box.submit(*training("long"))
    box.when(long, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    until(lambda: "With --time 1h it would." in box.refusal("run", "--no-wait", "true", code=1), "the advice")
    assert "--time 1h` starts it now, and stops it after that long." in box.gpuq("submit", "true").stdout

    run = box.popen(GPUQ, "run", "true")
    advised = re.search(r"`gpuq (edit \d+ --time 1h)` starts it now", run.stderr.readline())
    box.gpuq(*advised[1].split())
    assert run.wait(DEADLINE_S) == 0

    assert "`gpuq pause` pauses it" in box.refusal("hold", long)
    assert f"paused job, run `gpuq release {long}`" in box.refusal("resume", long)
