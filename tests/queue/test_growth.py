"""Nobody pays for a guess of `--mem auto`, and a failure is blamed on those who caused it."""

import shlex
import signal
import sys
from pathlib import Path

from gpuq.daemon.allowances import PATIENCE_S
from tests.box import CAPACITY_MIB, GATE, later, simjob, until
from tests.caps.jobs import STAND_IN
from tests.conveniences.test_notify import server  # noqa: F401


def script(box, argv, around="{}"):
    """The command of a job that runs `argv` from a file which it does not name, so that gpuq cannot see it change."""
    (box.work / "step").write_text(around.format(shlex.join(argv)))
    return "--mem", "auto", "sh", "-c", ". ./step"


def teach(box, mib):
    box.ended(box.submit(*script(box, simjob(mib, 0.1))))


def test_an_automatic_job_grows_into_unpromised_room_and_no_further(make_box):
    box = make_box([11264]).start()
    teach(box, 2000)
    neighbour = box.queue(later(simjob(4000, 0.1)), 4096)
    grown = box.ended(box.submit(*script(box, simjob(2000, 0.5, late_mib=6000))))
    assert (grown.state, grown.attempt) == ("succeeded", 1) and grown.reserved_mib < 2500
    job = box.submit(*script(box, simjob(2000, 0.5, late_mib=7500)))
    view = box.when(job, lambda view: view.earlier, "to be queued again")
    assert "it needs at least 7.3G" in view.earlier[0] and f"job {neighbour}" not in view.earlier[0]
    (box.work / "go").touch()
    assert [(box.ended(each).state, box.show(each).attempt) for each in (neighbour, job)] == [
        ("succeeded", 1),
        ("succeeded", 2),
    ]
    until(lambda: not any(box.home.allowances.iterdir()), "the allowances to be removed")


def test_a_neighbour_starts_only_once_the_allowance_has_shrunk(make_box):
    box = make_box([11264]).start()
    teach(box, 2000)
    job = box.submit(*script(box, simjob(2000), "exec {}"))
    box.on_gpu(job)
    box.gpuq("daemon", "restart")
    box.gpuq("run", "--no-wait", "--mem", "8G", *simjob(8000, 0.1))
    allowance = box.home.allowances / str(job)
    (process,) = box.worker_of(job).children()
    report = Path(process.environ()["GPUQ_JOB_PEAKS"], f"{process.pid}.json")

    def stop_with_the_whole_card():
        process.resume()
        until(lambda: str(CAPACITY_MIB) in allowance.read_text(), "the room to be offered again")
        until(lambda: str(CAPACITY_MIB * 2**20) in report.read_text(), "the job to follow")
        process.suspend()

    stop_with_the_whole_card()
    box.gpuq("run", "--no-wait", "--mem", "8G", "true")  # a slow neighbour is no lack of room
    stop_with_the_whole_card()
    neighbour = box.queue(["true"], 8192)
    assert (view := box.show(neighbour)).started_at or view.message == "starting"
    view = box.ended(neighbour)
    assert view.state == "succeeded" and view.started_at >= view.submitted_at + PATIENCE_S


def test_two_jobs_that_grow_at_once_leave_a_neighbour_its_room(make_box):
    box = make_box([11264]).start()
    teach(box, 1500)
    neighbour = box.queue(later(simjob(5000, 0.1)), 5120)
    # There is room for one, so each keeps its place until both have tried.
    command = script(box, simjob(4000), "echo ready; until [ -e grow ]; do sleep 0.05; done; {}; sleep 600")
    jobs = [box.submit(*command) for _ in range(2)]
    for job in jobs:
        box.printed(job, "ready")
    (box.work / "grow").touch()
    for job in jobs:
        box.printed(job, "OutOfMemory")
    (box.work / "go").touch()
    assert (box.ended(neighbour).state, box.show(neighbour).attempt) == ("succeeded", 1)


def test_running_out_is_seen_wherever_the_output_goes_and_whatever_the_exit_code(make_box):
    box = make_box([11264]).start()
    box.queue(["sleep", "600"], 3072)
    teach(box, 1000)
    # A pool that doubles cannot follow an allowance.
    view = box.ended(box.submit(*script(box, simjob(2000, 0.1, doubling=True), "{} > out.txt 2>&1 || true")))
    assert (view.state, view.attempt) == ("succeeded", 2) and "gpuq estimated" in view.earlier[0]
    assert "OutOfMemory" not in (box.work / "out.txt").read_text()

    hidden = "sh", "-c", shlex.join(simjob(5000, 0.1)) + " > out.txt 2>&1; exit $0"
    assert "`gpuq rerun 4 --mem 6G`" in box.ended(box.submit("--mem", "2G", *hidden, 1)).message
    assert box.ended(job := box.submit("--mem", "2G", *hidden, 0)).state == "succeeded"
    assert "exited with 0, but one of its processes ran out" in box.log(job)
    assert "ask for --mem 6G" in box.gpuq("run", "--mem", "2G", *hidden, 0).stderr


def test_the_next_run_in_a_terminal_learns_and_a_changed_file_is_not_trusted(make_box):
    box = make_box([11264]).start()
    (box.work / "size.yaml").write_text("1000")
    command = "run", "--mem", "auto", "sh", "-c", "simjob --doubling --seconds 0.1 --mib $(cat $0)", "size.yaml"
    box.gpuq(*command)
    box.gpuq(*command)
    assert "the same command" in box.show(2).placement
    (box.work / "size.yaml").write_text("4000")
    assert "run it again, and it gets more" in box.gpuq(*command, code=1).stderr
    assert "the same command" not in box.show(3).placement
    box.gpuq(*command)


def test_an_automatic_job_moves_to_the_larger_card_and_a_declared_one_is_sent_there(make_box):
    box = make_box([11264, 24576]).start()
    busy = box.submit("--gpu-ids", 1, "sleep", 600)
    automatic = box.submit("--mem", "auto", *simjob(15000, 0.1))
    box.when(automatic, lambda view: view.earlier, "to be queued again")
    declared = box.ended(box.submit(*simjob(15000, 0.1)))
    box.gpuq("cancel", busy)
    assert (box.ended(automatic).state, box.show(automatic).gpus, box.show(automatic).attempt) == ("succeeded", (1,), 2)
    box.gpuq(*declared.message.split("`")[1].split()[1:])
    assert box.ended(declared.id + 1).state == "succeeded"


def test_an_outsider_is_named_and_a_neighbour_that_was_tolerated_runs_on(make_box):
    box = make_box([11264] * 2).start()
    neighbours, victims = [], []
    for gpu, over_mib in enumerate((4, 400)):
        neighbours.append(box.submit("--gpu-ids", gpu, "--mem", "4G", *simjob(4096 + over_mib, ignore_cap=True)))
        victims.append(box.submit("--gpu-ids", gpu, "--mem", "5G", *later(simjob(5000))))
        box.when(neighbours[-1], lambda view, mib=4096 + over_mib: view.mem_mib == mib, "to be past its spike")
        box.outsider(gpu, simjob(4096, spike_mib=0))
    until(lambda: all(gpu.outside_mib == 4096 for gpu in box.status().gpus), "the outsiders to be counted")
    watched = box.show(neighbours[1]).gpu_hours
    box.when(neighbours[1], lambda view: view.gpu_hours > watched + 1 / 3600, "to be sampled twice more")
    (box.work / "go").touch()
    first, second = (box.when(job, lambda view: view.earlier, "to be queued again").earlier[0] for job in victims)
    assert first.endswith("outside the queue) held 4G of GPU 0") and "'s job" not in first
    assert f"outside the queue) held 4G of GPU 1, and {box.show(1).user}'s job {neighbours[1]} held 4.4G" in second
    assert [box.show(job).state for job in neighbours] == ["running"] * 2


def test_a_job_that_meets_a_spike_which_nobody_saw_runs_again(make_box):
    box = make_box([11264]).start()
    spike, honest = shlex.join(simjob(7000, ignore_cap=True, spike_mib=0)), shlex.join(simjob(6000, 0.1))
    # The daemon is stopped meanwhile, so that it cannot see the spike.
    job = box.queue(["sh", "-c", f"{GATE}; {honest}"], 6144)
    box.worker_of(job)
    (daemon,) = box.kill("daemon", signal.SIGSTOP)
    until(lambda: all(each.status() == "sleeping" for each in box.processes("sampler")), "the last reading to end")
    neighbour = box.outsider(0, shlex.split(spike))
    (box.work / "go").touch()
    until(lambda: box.ledger()[-1]["event"] == "oom", "the job to run out")
    neighbour.kill()
    neighbour.wait()
    daemon.resume()
    view = box.ended(job)
    assert view.state == "succeeded" and "within its 6G" in view.earlier[0] and "not known" in view.earlier[0]


def test_a_job_that_is_not_restarted_unasked_is_held_and_its_owner_told(make_box, server):  # noqa: F811
    box = make_box([11264]).start()
    teach(box, 1000)
    # Three restarts count like a long run. These are for an error that only a full card gives.
    crowded = "import os, sys, torch; torch.allocate(1); raise RuntimeError('CUDA error: out of memory')"
    first = f'[ "$GPUQ_ATTEMPT" -gt 3 ] || PYTHONPATH=$PYTHONPATH:{STAND_IN} exec {sys.executable} -c "{crowded}"; '
    server.may_answer.set()
    command = script(box, simjob(2000, 0.1, doubling=True), first + "{}")
    job = box.submit("--notify", *command, env={"APPRISE_URLS": server.address})
    view = box.when(job, lambda view: view.state == "held", "to be held")
    release = f"`gpuq release {job}`"
    assert view.attempt == 4 and release in view.message and release in box.log(job)
    assert release in " ".join(box.gpuq("status").stdout.split())
    (told,) = until(lambda: server.messages, "the notification")
    assert " held on " in told["title"] and release in told["message"]
    box.gpuq("release", job)
    assert (box.ended(job).state, box.show(job).attempt) == ("succeeded", 5)


def test_a_sweep_with_a_late_peak_starts_each_job_once(make_box):
    box = make_box([11264] * 2, jobs={"warm_after": "0.2s"}).start()
    sweep = box.submit("--mem", "auto", "--array", "1-6", "--wait", *simjob(2000, 2, late_mib=4500, tag="{index}"))
    assert [box.show(sweep + member).attempt for member in range(1, 7)] == [1] * 6


def test_another_users_job_can_read_its_allowance_but_not_change_it(lab):
    (lab.work / "step").write_text(shlex.join(simjob(1000, 0.1)))
    command = "--wait", "--mem", "auto", "sh", "-c", '[ ! -w "$GPUQ_JOB_ALLOWANCE" ] && . ./step'
    lab.submit(*command, user="nobody")
    (lab.work / "step").write_text(shlex.join(simjob(9000, 0.1)))
    view = lab.show(lab.submit(*command, user="nobody"))
    assert (view.attempt, view.reserved_mib) == (1, 1100)
