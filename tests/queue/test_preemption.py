"""Room that is lent and taken back, from the command line to the job's checkpoint."""

import json
import os
import sys

import pytest

from gpuq.models.states import State
from tests.box import until

ONE, OTHER = "daemon", "nobody"
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="running jobs as other users takes root")
# It counts until told to finish, and saves its count on USR1.
TRAINER = """
import pathlib, signal, sys, time
checkpoint, stop = pathlib.Path("checkpoint"), []
signal.signal(signal.SIGUSR1, lambda *_: stop.append(True))
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
print("from step", step)
while not (stop or pathlib.Path("finish").exists()):
    step += 1
    time.sleep(0.02)
checkpoint.write_text(str(step))
print("saved step", step)
"""


def gate(name):
    return "sh", "-c", f"until [ -e {name} ]; do sleep 0.05; done"


def running(box, job):
    return box.when(job, lambda view: view.state is State.RUNNING, "to start")


def test_a_job_beyond_its_quota_is_preempted_and_resumes(make_box):
    lab = make_box([11264] * 2, lab=True, scheduling={"user_quotas": {"*": {"gpus": 1}}}).start()
    running(lab, lab.submit(*gate("never"), user=ONE))
    over_quota = lab.submit("true", user=ONE)
    lent = lab.submit("--preemptible", "--signal", "USR1", sys.executable, "-c", TRAINER, user=ONE)
    lab.printed(lent, "from step 0")
    assert lab.show(over_quota).state is State.QUEUED

    urgent = lab.submit(*gate("done"), user=OTHER)
    running(lab, urgent)
    view = json.loads(lab.gpuq("show", lent, "--json", user=ONE).stdout)
    assert view["state"] == "queued" and f"job {urgent}" in view["earlier"][0]
    step = (lab.work / "checkpoint").read_text()
    (lab.work / "done").touch()
    lab.printed(lent, f"from step {step}")
    (lab.work / "finish").touch()
    assert (lab.ended(lent).state, lab.show(lent).attempt) == (State.SUCCEEDED, 2)
    lines = {line["user"]: line for line in json.loads(lab.gpuq("report", "--json").stdout)["people"]}
    assert (lines[ONE]["succeeded"], lines[ONE]["failed"]) == (1, 0)
    assert 0 < lines[ONE]["preemptible_gpu_hours"] < lines[ONE]["reserved_gpu_hours"]


def test_a_booking_is_lent_and_taken_back(make_box):
    lab = make_box([11264], lab=True).start()
    lab.gpuq("book", "--time", "8h", user=ONE)
    long = lab.submit("echo", user=OTHER)
    assert "book" in lab.show(long).message
    assert lab.ended(lab.submit("--time", "1m", "true", user=OTHER)).state is State.SUCCEEDED
    lent = lab.submit("--preemptible", *gate("done"), user=OTHER)
    running(lab, lent)

    own = lab.submit(*gate("done"), user=ONE)
    running(lab, own)
    assert (lab.show(lent).state, lab.show(long).state) == (State.QUEUED, State.QUEUED)
    (lab.work / "done").touch()
    assert lab.ended(lent).state is State.SUCCEEDED
    assert lab.show(long).state is State.QUEUED
    lab.gpuq("book", "--cancel", "1", user=ONE)
    until(lambda: lab.show(long).state is State.SUCCEEDED, "the card to be anyone's again")
