"""What dies or stalls, and what must come through."""

import signal
import subprocess

import pytest

from gpuq.protocol import Cancel, Message
from tests.box import DEADLINE_S, GATE, GPUQ, alive, later, simjob, until


def gated(code=0):
    return ["sh", "-c", f"echo $GPUQ_JOB_ID >> ran; {GATE}; exit {code}"]


def runs(box):
    return sorted(map(int, (box.work / "ran").read_text().split())) if (box.work / "ran").exists() else []


@pytest.mark.parametrize("parts", ["daemon", "redis", "sampler", "template", "daemon redis sampler"])
def test_jobs_reservations_and_exit_codes_come_through_a_kill(make_box, parts):
    box = make_box([11264]).start()
    first, second = box.queue(gated(5), 8192), box.queue(gated(6), 8192)
    until(lambda: runs(box), "the first to run")
    waiter = box.popen(GPUQ, "wait", first)
    for part in reversed(parts.split()):
        box.kill(part)
    third = box.submit("--mem", "8G", *gated(7))
    assert [box.show(job).state for job in (first, second, third)] == ["running", "queued", "queued"]
    (box.work / "go").touch()
    assert [box.ended(job).exit_code for job in (first, second, third)] == [5, 6, 7]
    assert runs(box) == [first, second, third] and waiter.wait(DEADLINE_S) == 5


def test_a_stale_lock_that_names_a_live_process_harms_nothing(box):
    bystander = box.popen("sleep", "600")
    box.kill("daemon")
    for lock in (box.home.private / "daemon.lock", box.home.redis / "lock"):
        lock.write_text(f"{bystander.pid}\n")
    assert box.ended(box.submit("true")).state == "succeeded"
    box.gpuq("daemon", "stop")
    assert bystander.poll() is None


def test_a_stalled_redis_fails_repeats_and_overbooks_nothing(make_box):
    box = make_box([11264]).start()
    first, second, third = (box.queue(gated(), 8192) for _ in range(3))
    until(lambda: runs(box), "the first to run")
    box.kill("redis", signal.SIGSTOP)
    (box.work / "go").touch()
    assert box.ended(first).state == "succeeded"
    until(lambda: "Redis does not answer" in box.gpuq("status").stdout, "the notice")
    assert "Nothing was submitted" in box.refusal("submit", "true", code=1)
    box.kill("redis", signal.SIGCONT)
    assert box.ended(third).state == "succeeded" and runs(box) == [first, second, third]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGCONT])
def test_a_job_in_the_hands_of_a_worker_that_dies_or_stalls_before_the_launch_runs_once(box, fate):
    box.ended(box.queue(["true"]))
    until(lambda: len(box.processes("worker")) == 3, "the spare workers")
    stalled = box.kill("worker", signal.SIGSTOP)
    job = box.queue(gated())
    if fate == signal.SIGCONT:
        until(lambda: runs(box), "another worker to take it")
    for worker in stalled:
        worker.send_signal(fate)
    (box.work / "go").touch()
    assert box.ended(job).state == "succeeded"
    until(lambda: not any(alive(worker.pid) for worker in stalled), "the old workers to go")
    assert runs(box) == [job]


def test_the_job_of_a_killed_worker_is_lost_and_holds_its_card_until_it_is_gone(make_box):
    box = make_box([11264]).start()
    job, following = box.queue(gated(), 8192), box.queue(["true"], 8192)
    box.worker_of(job).kill()
    box.when(job, lambda view: view.message == "its worker was killed", "to be seen as orphaned")
    assert box.show(following).state == "queued"
    (box.work / "go").touch()
    view = box.ended(job)
    assert (view.state, view.reason, view.exit_code) == ("failed", "lost", None)
    assert box.ended(following).state == "succeeded"


def test_an_orphaned_job_can_still_be_cancelled_and_timed_out(box):
    cancelled, timed = box.submit(*simjob(100)), box.submit("--time", "1h", *simjob(100))
    for job in (cancelled, timed):
        box.worker_of(job).kill()
    box.gpuq("cancel", cancelled)
    box.gpuq("edit", timed, "--time", "1s")
    assert (box.ended(cancelled).reason, box.ended(timed).reason) == ("cancelled", "timeout")
    assert not any(alive(line["pid"]) for line in box.ledger())


@pytest.mark.parametrize("restart", [False, True])
def test_a_job_whose_attempt_files_are_deleted_still_ends_and_can_be_cancelled(box, restart):
    ending, cancelled = box.queue(gated(5)), box.queue(simjob(1000))
    until(lambda: runs(box) and box.show(ending).peak_ram_mib, "the first to be sampled")
    box.on_gpu(cancelled)
    for file in box.home.attempts.glob("*.launch*"):
        file.unlink()
    (box.home.attempts / f"{cancelled}-1.brief").unlink()
    if restart:
        until((box.home.attempts / f"{cancelled}-1.brief").exists, "the next sample")
        box.gpuq("daemon", "restart")
    assert [box.show(job).state for job in (ending, cancelled)] == ["running"] * 2
    box.gpuq("cancel", cancelled)
    assert box.ended(cancelled).state == "cancelled" and not alive(box.ledger()[0]["pid"])
    (box.work / "go").touch()
    view = box.ended(ending)
    # With no stage file, a new daemon does not know the worker, and may see the job gone before the worker's word.
    assert view.exit_code == 5 or (restart and view.reason == "lost")


def test_after_a_power_cut_jobs_are_lost_or_retried_and_the_queue_is_kept(make_box):
    box = make_box([11264, 11264]).start()
    lost, retried, waiting = box.queue(gated()), box.queue(gated(), retries=1), box.queue(gated())
    until(lambda: len(runs(box)) == 2, "two to run")
    box.kill(None, signal.SIGSTOP)
    box.kill(None)
    (box.work / "go").touch()
    box.start()
    assert [box.ended(job).reason for job in (lost, retried, waiting)] == ["lost", None, None]
    assert runs(box) == [lost, retried, retried, waiting]


def test_a_damaged_redis_file_is_backed_up_repaired_and_reported(make_box):
    box = make_box([11264, 11264]).start()
    kept = box.queue(["true"])
    box.ended(kept)
    box.ask(Cancel(ids=(kept,)), Message)  # answered once all is stored
    file = next(path for path in box.home.redis.rglob("*.aof") if "base" not in path.name)
    sound = file.stat().st_size
    running, _, dropped = box.queue(gated(4)), box.queue(gated()), box.queue(gated())
    until(lambda: len(runs(box)) == 2, "two to run")
    box.kill("daemon")
    box.kill("redis")
    with file.open("r+b") as damaged:
        damaged.seek(sound)
        damaged.write(b"\0" * 64)
    notice = " ".join(box.gpuq("status").stdout.split())
    assert "was damaged" in notice and f"of jobs {running} to {dropped}, only those that had started" in notice
    assert list(box.home.redis.glob(f"damaged-*/{file.name}"))
    (box.work / "go").touch()
    assert (box.show(kept).state, box.ended(running).exit_code) == ("succeeded", 4)
    assert box.submit("true") == dropped + 1 and runs(box) == [running, running + 1]


def test_a_full_disk_refuses_submits_and_loses_nothing(make_box):
    box = make_box([11264], limits={"free_disk": "4M"})
    box.home.private.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16M", "none", box.home.private], capture_output=True
    ).returncode:
        pytest.skip("a small disk takes the right to mount")
    try:
        box.start()
        first, second = box.queue(gated(5)), box.queue(gated(6))
        until(lambda: runs(box), "the first to run")
        subprocess.run(["dd", "if=/dev/zero", f"of={box.home.private}/filler", "bs=4k"], capture_output=True)
        assert "is full" in box.refusal("submit", "true", code=1)
        (box.work / "go").touch()
        assert box.ended(first).exit_code == 5 and "is full" in box.show(second).message
        box.kill("daemon")
        (box.home.private / "filler").unlink()
        box.start()
        assert [box.ended(job).exit_code for job in (first, second)] == [5, 6] and runs(box) == [first, second]
    finally:
        box.kill(None)  # afterwards, its Redis could not be told from any other
        subprocess.run(["umount", "--lazy", box.home.private], check=True)


def test_a_bad_setting_is_named_with_the_nearest_key_and_stops_no_job(box):
    job = box.queue(gated())
    box.configure(jobs={"grase": "5s"})
    (notice,) = box.status().notices
    assert str(box.home.config) in notice and "no key jobs.grase; the nearest is jobs.grace" in notice
    box.gpuq("daemon", "stop")
    assert "the nearest is jobs.grace" in box.refusal("status", code=1)
    box.home.config.write_bytes(b"\xef\xbb\xbf[jobs]\r\ngrace = ' 5 S '\r\n")
    (box.work / "go").touch()
    box.gpuq("wait", job)


def test_jobs_keep_their_environments_through_a_repair_under_a_live_daemon(make_box):
    box = make_box([11264]).start()
    box.gpuq("drain")
    file = next(path for path in box.home.redis.rglob("*.aof") if "base" not in path.name)
    sound = file.stat().st_size
    job = box.submit("sh", "-c", "echo $TOKEN", env={"TOKEN": "kept"})
    with file.open("r+b") as damaged:
        damaged.seek(sound)
        damaged.write(b"\0" * 64)
    box.kill("redis")
    until(lambda: any("stored again" in notice for notice in box.status().notices), "the repair")
    box.gpuq("resume")
    box.printed(job, "kept")


def test_a_job_runs_again_if_the_loss_of_another_gpu_renumbers_its_own_as_it_starts(make_box):
    box = make_box([11264, 11264]).start()
    job = box.submit("--gpu-ids", 1, *later(simjob(1000, 0.1)))
    box.worker_of(job)
    box.fault("lost-0")
    (box.work / "go").touch()
    view = box.ended(job)
    assert view.state == "succeeded" and "GPU 1 changed its number" in view.earlier[0]


def test_a_job_that_a_renumbering_puts_on_the_wrong_card_is_not_blamed_and_runs_again(make_box):
    box = make_box([11264] * 3).start()
    neighbour = box.submit("--gpu-ids", 2, "--mem", "10G", *simjob(1000))
    box.on_gpu(neighbour)
    job = box.submit("--gpu-ids", 1, "--mem", "4G", *later(simjob(3000)))
    box.worker_of(job)
    box.fault("lost-0")
    (box.work / "go").touch()
    view = box.when(job, lambda view: view.ended_at or (view.attempt == 2 and view.mem_mib), "to run again")
    assert view.state == "running" and "GPU 1 changed its number" in view.earlier[0], view.message
    assert [line["gpus"] for line in box.ledger() if line["event"] == "start"] == [[2], [2], [1]]


def test_a_gpu_that_returns_is_seen_at_once_since_it_renumbers_the_others(make_box):
    box = make_box([11264, 11264], host={"sample_every": "0.2s"}).start()
    box.queue(["sleep", "600"], gpus=0)
    box.fault("gone-0")
    box.kill("sampler")
    until(lambda: [gpu.unavailable for gpu in box.status().gpus] == ["lost by the driver", None], "the loss")
    box.fault("gone-0", on=False)
    until(lambda: not box.status().gpus[0].unavailable, "its return")
    box.submit("--gpu-ids", 1, "--wait", *simjob(1000, 0.1))
    assert box.ledger()[0]["gpus"] == [1]
