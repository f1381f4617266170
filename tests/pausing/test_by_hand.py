"""`gpuq pause` and `gpuq release`, and what can happen to a job while it is paused."""

import json
import re
import sys

import pytest

from gpuq.errors import Refused
from gpuq.protocol import Amendment, Edit, Message, Pause, Release
from tests.box import FOREVER, GPUQ, simjob, until
from tests.pausing.jobs import STAND_IN, finish, goes_on, pause, rests, steps, training


@pytest.fixture
def box(make_box):
    return make_box([11264]).start()


def test_a_pause_stops_the_clock_and_outlasts_the_daemon_the_worker_and_an_outsider(box):
    job = box.submit(*training("a"))
    goes_on(box, "a")
    box.when(job, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    assert re.search("`gpuq release 1`, or for (12h|11h59m)", box.gpuq("pause", job).stdout)
    view, made = rests(box, job), steps(box, "a")
    shown = json.loads(box.gpuq("show", job, "--json").stdout)
    assert (shown["state"], shown["paused"], shown["message"]) == ("running", True, "paused by its owner")

    # It has two seconds left, and is paused for longer than that under each of its supervisors.
    limit_s = view.gpu_hours * 3600 + 2
    box.ask(Edit(id=job, amendment=Amendment(time_s=limit_s)), Message)
    box.kill("daemon")
    box.start()
    box.when(job, lambda later: later.paused_s > (view.paused_s or 0) + 3, "to stay paused")
    box.worker_of(job).kill()
    later = box.when(job, lambda later: later.paused_s > (view.paused_s or 0) + 5, "to stay paused")
    # Between two counts of the pause, the charge runs a little ahead.
    box.when(job, lambda later: later.paused and later.gpu_hours < view.gpu_hours + 1 / 3600, "to be charged no more")

    outsider = box.outsider(0, simjob(6000, spike_mib=0))
    until(lambda: box.status().gpus[0].outside_mib, "the outsider to be seen")
    box.gpuq("release", job)
    waits = box.when(job, lambda view: view.paused_s > later.paused_s + 2, "to wait for its room")
    assert (waits.message, steps(box, "a")) == ("paused until its room is free", made)
    box.ask(Edit(id=job, amendment=Amendment(time_s=FOREVER)), Message)
    outsider.kill()
    goes_on(box, "a")
    limit_s = box.show(job).gpu_hours * 3600 + 1
    box.ask(Edit(id=job, amendment=Amendment(time_s=limit_s)), Message)
    view = box.ended(job)
    assert view.reason == "timeout" and view.gpu_hours * 3600 > limit_s - 0.1 and "going on after" in box.log(job)


def test_a_cancel_wakes_it_to_write_its_checkpoint_but_not_into_the_memory_of_others(box):
    jobs = [box.queue(training(kind, kind, 3000), 4500) for kind in ("checkpoint", "greedy")]
    for job in jobs:
        pause(box, job)
    box.on_gpu(box.submit("--mem", "8G", "--time", "5m", *simjob(1000)))  # it has yet to take most of its room
    for job in reversed(jobs):
        box.gpuq("cancel", job)
        assert box.ended(job).state == "cancelled"
    assert "wrote a checkpoint" in (log := box.log(jobs[0]))
    assert "paused 1 time, for " in log and "grace" not in log
    assert "OutOfMemoryError" in box.log(jobs[1])
    until(lambda: not list(box.home.pauses.iterdir()), "the orders to be removed")


def test_attached_jobs_and_inference_pause_too_and_an_owner_cannot_pause_for_ever(box):
    client = box.popen(GPUQ, "run", "--mem", "4G", *training("run", "inference", 2000))
    goes_on(box, "run")
    pause(box, 1)
    script = f"import gpuq, runpy, sys; gpuq.reserve('4G'); sys.argv = {training('cell', 'plain', 2000)[1:]}"
    script += "; runpy.run_path(sys.argv[0])"
    box.popen(sys.executable, "-c", script, env={"PYTHONPATH": str(STAND_IN)})
    goes_on(box, "cell")
    pause(box, 2)
    box.ask(Release(ids=(2,)), Message)
    goes_on(box, "cell")

    box.configure(jobs={"max_pause": "3s"})
    goes_on(box, "run")
    assert "jobs.max_pause allows no more" in box.refusal("pause", 1)
    view = finish(box, "run", 1)
    assert view.state == "succeeded" and "released after 3s" in view.notes[0] and view.paused_s >= 3
    assert "gpuq: paused by its owner" in client.communicate()[1]


def test_what_cannot_pause_is_refused(make_box):
    box = make_box([11264], jobs={"max_no_pause": "1h"}).start()
    other, waiting = box.queue(simjob(1000, FOREVER)), box.queue(["true"])
    box.on_gpu(other)
    for job, cause in {other: "has not made a PyTorch step", waiting: "`gpuq hold 2` keeps"}.items():
        with pytest.raises(Refused, match=cause):
            box.ask(Pause(ids=(job,)), Message)
    assert "up to 1h here" in box.refusal("submit", "--no-pause", "true")
    timed = box.submit("--no-pause", "--time", "1h", "true")
    assert "up to 1h here" in box.refusal("edit", timed, "--time", "2h")


def test_only_an_administrator_ends_an_administrators_pause(lab):
    job = lab.submit(*training("a"), user="nobody")
    pause(lab, job)
    assert "nobody's" in lab.refusal("release", job, user="daemon")
    lab.gpuq("pause", job, user="nobody")
    assert "was paused by root" in lab.refusal("release", job, user="nobody")
    lab.ask(Release(ids=(job,)), Message)
    goes_on(lab, "a")
