"""What comes between the steps of a pause, or of a job's end."""

import shlex

import pytest

from gpuq.errors import Refused
from gpuq.models.request import Resources
from gpuq.protocol import Amendment, Edit, Message, Pause
from tests.box import GATE, simjob, until
from tests.pausing.jobs import finish, goes_on, pause, training


@pytest.fixture
def box(make_box):
    return make_box([11264]).start()


def test_jobs_whose_launch_files_are_deleted_go_on_and_hold_up_nothing(box):
    """The next daemon cannot tell what their workers understand."""
    paused = box.queue(training("a", "plain", 3000), 4500)
    lent = box.queue(simjob(1000), resources=Resources(mem_mib=5000, preemptible=True))
    box.on_gpu(lent)
    pause(box, paused)
    box.kill("daemon")
    for file in box.home.attempts.glob("*.launch"):
        file.unlink()
    box.start()
    goes_on(box, "a")
    waiting = box.queue(["true"], 5000)
    assert box.ended(box.queue(["true"], gpus=0)).state == "succeeded"
    assert finish(box, "a", paused).state == box.ended(waiting).state == "succeeded"


def test_a_job_that_is_past_its_time_limit_is_not_paused(box):
    """Its worker stops it without a word to the daemon."""
    stubborn = f"(trap '' TERM; exec {shlex.join(training('a'))}) & trap 'echo stopping' TERM; wait; wait"
    job = box.queue(["sh", "-c", stubborn], grace_s=600)
    box.when(job, lambda view: (view.mem_mib or 0) > 8000 and view.gpu_hours > 1 / 3600, "to run for a second")
    box.ask(Edit(id=job, amendment=Amendment(time_s=1)), Message)
    with pytest.raises(Refused, match="it is being stopped"):
        box.ask(Pause(ids=(job,)), Message)
    box.printed(job, "stopping")
    assert finish(box, "a", job).reason == "timeout"


def test_a_failed_job_leaves_no_file_if_its_worker_dies_before_the_reading(box):
    job = box.queue(["sh", "-c", f"echo $GPUQ_JOB_PEAKS; {GATE}; exit 3"])
    folder, worker = box.work / box.printed(job, "\n").strip(), box.worker_of(job)
    box.fault("hang")
    (box.work / "go").touch()
    until(lambda: any(box.home.attempts.glob("*.failing.*")), "the failure")
    worker.suspend()
    control = box.home.attempts / f"{job}-1.brief"
    until(lambda: '"checking_cuda":true' in control.read_text(), "the reading to begin")
    worker.kill()
    assert box.ended(job).exit_code == 3
    until(lambda: not control.exists(), "its files to be removed")
    box.fault("hang", on=False)
    box.ended(box.queue(["true"]))
    until(lambda: not [*box.home.attempts.iterdir()] and not folder.exists(), "nothing to be left")
