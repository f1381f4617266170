"""A job is its whole process tree."""

import getpass
import os
import resource
import sys

import pytest

from gpuq.models.request import Resources
from gpuq.protocol import Amendment, Edit, Message
from tests.box import GATE, GPUQ, alive, simjob, until

# One child in the background, and one that leaves the session and its parent.
CHILDREN = "sleep 600 & echo $! >> pids; (setsid sleep 600 & echo $! >> pids); echo ready; "


def children(box, job):
    box.printed(job, "ready")
    return [int(pid) for pid in (box.work / "pids").read_text().split()]


@pytest.mark.parametrize("ending", ["cancel", "timeout", "exit"])
def test_no_child_is_left_however_the_job_ends(box, ending):
    job = box.submit("sh", "-c", CHILDREN + ("" if ending == "exit" else "wait"))
    pids = children(box, job)
    if ending == "cancel":
        box.gpuq("cancel", job)
    elif ending == "timeout":
        box.gpuq("edit", job, "--time", "1s")
    view = box.ended(job)
    wanted = {"cancel": ("cancelled", "cancelled"), "timeout": ("failed", "timeout"), "exit": ("succeeded", None)}
    assert (view.state, view.reason) == wanted[ending]
    assert len(pids) == 2 and not any(map(alive, pids))
    named = "stopped what it left running idle: sleep"
    assert (named in box.log(job), named in view.notes) == (ending == "exit",) * 2


BUSY_FOR_4S = "import sys, time\nend = time.time() + 4\nwhile time.time() < end: pass\nopen('model', 'w')\nsys.exit({})"


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (3, "failed")])
def test_work_left_in_the_background_is_waited_for_and_decides_the_result(box, code, state):
    job = box.queue(["sh", "-c", 'sleep 600 & nohup "$0" -c "$1" &', sys.executable, BUSY_FOR_4S.format(code)])
    dependant = box.queue(["cat", "model"], after=(job,))
    view = box.ended(job)
    assert (view.state, view.exit_code) == (state, code) and "the command has ended; waiting for py" in box.log(job)
    assert box.ended(dependant).state == ("cancelled" if code else "succeeded")
    assert not code or "left running in the background: exit code 3" in view.message


def test_background_work_that_keeps_only_its_gpu_busy_is_waited_for(box):
    job = box.queue(["sh", "-c", f"({' '.join(simjob(1000, 6))} && touch model) &"])
    assert box.ended(job).state == "succeeded" and (box.work / "model").exists()


def test_a_job_can_ask_for_a_longer_grace_up_to_the_labs_limit(make_box):
    box = make_box(jobs={"grace": "1s", "max_grace": "1m"})
    assert "at most 1m" in box.refusal("submit", "--grace", "2m", "true")
    saving = "trap 'sleep 3; echo saved; exit' TERM; echo ready; sleep 600 & wait"
    patient, hasty = box.submit("--grace", "30s", "sh", "-c", saving), box.submit("sh", "-c", saving)
    for job in (patient, hasty):
        box.printed(job, "ready")
    box.gpuq("cancel", patient, hasty)
    assert "killed 1s after SIGTERM" in box.ended(hasty).message and "half written" in box.log(hasty)
    assert box.ended(patient).message.endswith(getpass.getuser()) and "saved" in box.log(patient)
    assert "saved" not in box.log(hasty)


def test_a_cancelled_job_may_checkpoint_and_is_killed_after_the_grace(make_box):
    box = make_box([11264], jobs={"grace": "2s"}).start()
    stubborn = (
        "trap 'echo checkpoint' TERM; (trap '' TERM; exec simjob --mib 9000 --seconds 600) & while :; do wait; done"
    )
    job, following = box.queue(["sh", "-c", stubborn], 10000), box.queue(simjob(9000, 0.1), 10000)
    box.on_gpu(job)
    box.gpuq("cancel", job)
    assert (box.ended(job).exit_code, box.log(job).count("checkpoint")) == (137, 1)
    assert box.ended(following).state == "succeeded" and box.show(following).attempt == 1


def test_a_job_that_exits_cleanly_at_its_time_limit_has_still_failed(box):
    job = box.submit("sh", "-c", "trap 'exit 0' TERM; echo ready; sleep 600 & wait")
    box.printed(job, "ready")
    box.gpuq("edit", job, "--time", "1s")
    assert "time limit of 1s" in box.gpuq("wait", job, code=1).stdout


def test_a_running_jobs_time_can_be_changed(box):
    shorter = box.submit("sleep", "600")
    # Not by commands, whose start-up on a busy machine can outlast the first limit.
    longer = box.queue(["sleep", "5"], resources=Resources(time_s=3))
    box.worker_of(longer)
    box.ask(Edit(id=longer, amendment=Amendment(time_s=3600)), Message)
    box.gpuq("edit", shorter, "--time", "1s")
    assert (box.ended(shorter).reason, box.ended(longer).state) == ("timeout", "succeeded")


def test_the_whole_tree_is_measured(box):
    hog = "python3 -c 'import time; x = b\"x\" * 200 * 2**20\nwhile time.process_time() < 1: pass\ntime.sleep(600)'"
    # Whether two start-up spikes add up depends on whether they come at the same moment.
    steady = "simjob --spike-mib 0 --seconds 600"
    line = f"{steady} --mib 550 --util 20 & (setsid {steady} --mib 1550 --util 30 &); {hog}"
    job = box.queue(["sh", "-c", line], 4096)
    box.when(job, lambda view: view.mem_mib == 3000 and view.util == 50 and view.cpu_s >= 1, "to be measured")
    box.gpuq("cancel", job)
    view = box.ended(job)
    assert view.peak_mem_mib == 3000 and 200 <= view.peak_ram_mib < 300
    assert not box.status().gpus[0].used_mib


def test_a_job_over_its_ram_is_stopped_alone(box):
    neighbour = box.submit("sleep", "600")
    job = box.submit("--ram", "100M", "python3", "-c", "import time; x = b'x' * 400 * 2**20; time.sleep(600)")
    view = box.ended(job)
    assert view.reason == "out-of-ram" and "--ram" in view.message
    assert box.show(neighbour).state == "running"


def test_stopping_an_idle_daemon_leaves_no_process(box):
    box.ended(box.queue(["true"]))
    assert len(box.processes()) >= 4
    box.gpuq("daemon", "stop")
    until(lambda: not box.processes(), "every process to end", 5)
    assert box.gpuq("daemon", "stop").stdout == "The daemon is not running.\n"


def test_stopping_the_daemon_leaves_jobs_running_and_keeps_their_codes(box):
    job = box.queue(["sh", "-c", f"{GATE}; exit 9"], gpus=4)
    waiting = box.queue(["true"])
    assert "1 job will run on; 1 job will wait" in box.gpuq("daemon", "stop").stdout
    (box.work / "go").touch()
    until(lambda: not box.processes(), "the job and its worker to end")
    box.gpuq("wait", job, code=9)
    box.gpuq("wait", waiting)


def test_a_daemon_in_the_foreground_stops_on_sigterm(make_box):
    box = make_box()
    daemon = box.popen(GPUQ, "daemon", "run")
    until(box.home.socket.exists, "the socket")
    assert "already serves" in box.refusal("daemon", "run", code=1)
    daemon.terminate()
    assert daemon.wait(20) == 0
    until(lambda: not box.processes(), "every process to end", 5)


def test_a_job_has_its_submitters_conditions_and_not_those_of_whoever_started_the_daemon(make_box):
    def hampered():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        os.nice(5)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    box = make_box()
    says = "sh", "-c", "echo $(ulimit -Hn) $(nice)"
    counts_cores = f"env -u OMP_NUM_THREADS nproc; {GATE}"
    running = box.submit("sh", "-c", counts_cores, preexec_fn=hampered)
    box.worker_of(running)
    free, low = box.submit(*says), box.submit(*says, preexec_fn=hampered)
    (box.work / "go").touch()
    assert [box.ended(job).state for job in (running, free, low)] == ["succeeded"] * 3
    nice = os.nice(0)
    assert box.log(free).split()[:2] == [str(resource.getrlimit(resource.RLIMIT_NOFILE)[1]), str(nice)]
    assert box.log(low).split()[:2] == ["256", str(min(19, nice + 5))]
    assert int(box.log(running).split()[0]) >= len(os.sched_getaffinity(0))
