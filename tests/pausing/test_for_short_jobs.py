"""A long job pauses by itself for a short one that does not fit."""

import shlex

import pytest

from gpuq.daemon.pauses import PATIENCE_S
from tests.box import DEADLINE_S, simjob, until
from tests.pausing.jobs import finish, goes_on, rests, steps, training


def test_a_short_job_runs_in_a_long_ones_room_which_is_back_before_that_goes_on(make_box):
    box = make_box([11264, 11264]).start()
    timed = box.submit("--no-pause", *training("timed"))
    long = box.submit(*training("long"))
    for job in (timed, long):
        box.when(job, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    patient = box.submit("--mem", "9G", "true")
    short = box.submit("--mem", "9G", "--time", "5m", *simjob(9000))
    assert rests(box, long).message == f"paused for job {short}"
    assert box.on_gpu(short).gpus == box.show(long).gpus
    assert "goes on by itself" in box.refusal("release", long)

    made = steps(box, "long")
    box.kill("daemon")
    box.start()
    assert rests(box, long) and box.show(short).state == "running" and steps(box, "long") == made
    box.gpuq("cancel", short)
    goes_on(box, "long")
    assert box.show(patient).state == "queued" and not box.show(timed).paused_s

    view = finish(box, "long", long)
    assert (view.state, view.attempt) == ("succeeded", 1)
    assert view.gpu_hours * 3600 < view.ended_at - view.started_at - view.paused_s + 0.01
    assert f"gpuq: paused for job {short}" in (log := box.log(long)) and "paused 1 time, for" in log


@pytest.mark.slow
def test_a_job_that_reaches_no_safe_point_is_passed_over_for_another(make_box):
    box = make_box([11264, 11264]).start()
    jobs = {name: box.submit(*training(name)) for name in "ab"}
    for job in jobs.values():
        box.when(job, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    # Whichever is asked first does not answer.
    for name in jobs:
        (box.work / f"{name}.stuck").touch()
        goes_on(box, name)
    short = box.submit("--mem", "9G", "--time", "5m", "true")
    (order,) = until(lambda: list(box.home.pauses.glob("*-1")), "the order")
    stuck, other = sorted(jobs, key=lambda name: f"{jobs[name]}-1" != order.name)
    (box.work / f"{other}.stuck").unlink()
    view = until(lambda: (view := box.show(short)).ended_at and view, "the short job", PATIENCE_S + DEADLINE_S)
    assert view.state == "succeeded" and view.gpus == box.show(jobs[other]).gpus
    assert not order.exists() and not box.show(jobs[stuck]).paused_s
    goes_on(box, stuck)


def test_a_guest_that_has_left_is_not_blamed_when_the_long_job_runs_out(make_box):
    box = make_box([11264]).start()
    long = box.submit("sh", "-c", f"{shlex.join(training('long'))}; {shlex.join(simjob(12000))}")
    box.when(long, lambda view: (view.mem_mib or 0) > 8000, "to be measured")
    short = box.submit("--time", "5m", *simjob(6000))
    box.on_gpu(short)
    box.gpuq("cancel", short)
    goes_on(box, "long")
    view = finish(box, "long", long)
    assert view.attempt == 1 and "with a whole GPU" in view.message
