"""Jobs that go back to the queue under the same id, that start late, or that wait for a failure or a namesake."""

import sys
import time

from gpuq.models.request import Grid
from gpuq.models.states import Reason, State
from gpuq.protocol import Cancel, Message, Requeue
from tests.box import GPUQ, until

# It saves on USR1 and exits with 0. Its loader inherits the handler, and must not get the signal.
SAVER = """
import os, signal, sys, time
attempt = os.environ["GPUQ_ATTEMPT"]
def save(*_):
    print("saved", attempt, "in", "main" if os.getpid() == main else "loader")
    sys.exit()
main = os.getpid()
if attempt != sys.argv[1]:
    signal.signal(signal.SIGUSR1, save)
    if os.fork():
        print("ready", attempt)
    time.sleep(600)
"""
# Like Lightning: it asks to be requeued when it is stopped, and then trains on.
STUBBORN = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: print("asked", subprocess.call([sys.argv[1], "requeue"])) or
              signal.signal(signal.SIGTERM, signal.SIG_IGN))
print("ready")
if os.environ["GPUQ_ATTEMPT"] == "1":
    time.sleep(600)
"""


def test_a_requeued_job_gets_its_signal_and_goes_on_under_its_id(box):
    (box.work / "saver.py").write_text(SAVER)
    wrapped = f"trap 'rm -f scratch' EXIT; {sys.executable} saver.py 3; echo wrapper lived"
    job = box.submit("--signal", " sigUsr1 ", "bash", "-c", wrapped)
    later = box.queue(["true"], after=(job,))
    for attempt in (1, 2):
        box.printed(job, f"ready {attempt}")
        assert box.gpuq("requeue", job).stdout == f"Requeued job {job}.\n"
    view = box.ended(job)
    assert (view.state, view.attempt, len(view.earlier)) == (State.SUCCEEDED, 3, 2)
    log = box.log(job)
    assert [line for line in log.splitlines() if "saved" in line] == ["saved 1 in main", "saved 2 in main"]
    assert log.count("wrapper lived") == 3 and log.count("queued again") == 2
    assert box.ended(later).state is State.SUCCEEDED
    assert "gpuq rerun" in box.refusal("requeue", job)
    assert "Say what to requeue" in box.refusal("requeue")


def test_a_job_that_is_stopped_for_its_time_limit_can_requeue_itself_and_is_then_ended_soon(box):
    job = box.submit("--time", "3s", "--grace", "5m", sys.executable, "-c", STUBBORN, GPUQ)
    view = box.ended(job)
    assert (view.state, view.attempt) == (State.SUCCEEDED, 2)
    assert "at its own request" in view.earlier[0]
    assert "asked 0" in box.log(job) and "half written" not in box.log(job)


def test_a_job_is_continued_at_its_time_limit_but_not_after_an_error(box):
    saver = ("--time", "1m", "--signal", "usr1@57", sys.executable, "-c", SAVER)
    continued, used_up = (box.submit("--continuations", "1", *saver, last) for last in ("2", "9"))
    broken = box.submit("--continuations", "5", "--time", "1m", "false")
    assert "add --time" in box.refusal("submit", "--continuations", "5", "true")
    assert "shorter time" in box.refusal("submit", "--time", "1m", "--signal", "USR1@5m", "true")
    assert (box.ended(continued).state, box.show(continued).attempt) == (State.SUCCEEDED, 2)
    # It saved and exited with 0, so its work is not done.
    assert (box.ended(used_up).reason, box.show(used_up).attempt) == (Reason.TIMEOUT, 2)
    assert (box.ended(broken).reason, box.show(broken).attempt) == (Reason.ERROR, 1)


def test_a_job_that_requeues_itself_at_once_is_slowed_down(box):
    job = box.queue([GPUQ, "requeue"])
    view = box.when(job, lambda view: "keeps being requeued" in (view.message or ""), "to be slowed down")
    assert view.attempt >= 4
    box.gpuq("cancel", job)
    assert box.ended(job).state is State.CANCELLED


def test_requeueing_a_sweep_takes_its_running_jobs_and_a_cancel_wins(box):
    argv = ["sh", "-c", "trap '' TERM; echo ready $GPUQ_ATTEMPT; while [ ! -e go$GPUQ_ATTEMPT ]; do sleep .05; done"]
    sweep = box.queue(argv, grid=Grid(parameters={"n": ("1", "2", "3")}), max_running=2)
    first, second = sweep + 1, sweep + 2
    for job in (first, second):
        box.printed(job, "ready 1")
    assert box.ask(Requeue(ids=(sweep,)), Message).text == f"Requeued jobs {first}, {second}."
    box.ask(Cancel(ids=(second,)), Message)
    assert "being stopped" in box.refusal("requeue", second)
    box.kill("daemon")
    for name in ("go1", "go2"):
        (box.work / name).touch()
    box.start()
    box.ended(sweep)
    endings = [(view.state, view.attempt) for view in map(box.show, (first, second, sweep + 3))]
    assert endings == [(State.SUCCEEDED, 2), (State.CANCELLED, 1), (State.SUCCEEDED, 1)]


def test_begin_keeps_a_job_waiting_through_a_restart_and_is_read_in_the_users_zone(box):
    (box.work / "job.sh").write_text("#!/bin/sh\n#SBATCH --gpus=1\n#GPUQ --begin 'Tomorrow 9:00'\n")
    late = box.submit("job.sh", env={"TZ": "XXX-9"})
    assert time.gmtime(box.show(late).begin_at)[3:5] == (0, 0)
    assert "is queued: begins in 2h" in box.gpuq("submit", "--begin", "2h1m", "--sweep", "n=1,2", "echo", "{n}").stdout
    box.gpuq("daemon", "restart")
    assert box.show(late).message.startswith("begins in")
    assert not any(gpu.jobs for gpu in box.status().gpus)
    box.gpuq("edit", late + 1, "--begin", "now")
    assert box.ended(late + 1).state is State.SUCCEEDED
    box.gpuq("edit", late, "--begin", "2s")
    view = box.ended(late)
    assert view.started_at >= view.begin_at
    assert "in the past" in box.refusal("rerun", late, "--begin", "2020-01-01")


def test_after_failure_and_singleton(box):
    good, bad = box.queue(["true"], held=True), box.queue(["false"], held=True)
    unneeded, rescue = (box.submit("--after-failure", job, "true") for job in (good, bad))
    chain = [box.queue(["true"], name="chain", singleton=True, held=not place) for place in range(3)]
    box.gpuq("cancel", chain[1])
    assert box.show(chain[2]).message == f"after job {chain[0]}"
    box.gpuq("daemon", "restart")
    assert box.show(chain[2]).message == f"after job {chain[0]}"
    box.gpuq("release", good, bad, chain[0])
    assert box.ended(chain[2]).started_at >= box.ended(chain[0]).ended_at
    assert box.ended(rescue).state is State.SUCCEEDED
    assert box.ended(unneeded).reason is Reason.DEPENDENCY
    assert "succeeded" in box.show(box.queue(["true"], after_failure=(good,))).message
    until(lambda: not box.status().counts, "the queue to empty")
