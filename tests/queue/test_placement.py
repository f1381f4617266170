"""Where jobs go, by the simulator's ledger."""

import json
import os
import pwd
from collections import Counter

from tests.box import GATED, simjob, until


def cards_of(box, jobs):
    return [box.show(job).gpus for job in jobs]


def test_a_burst_of_jobs_that_allocate_late_gets_a_card_each(box):
    jobs = [box.queue(simjob(8000, warmup=300), 8192) for _ in range(10)]
    assert cards_of(box, jobs) == [(0,), (1,), (2,), (3,), *[()] * 6]
    assert box.show(jobs[-1]).message == "needs 8G; the most free is 2.9G"


def test_twelve_small_jobs_all_run_at_once(box):
    for _ in range(12):
        box.queue(simjob(3000), 3072)
    until(lambda: len(box.ledger()) == 12, "all to allocate")
    assert Counter((line["event"], *line["gpus"]) for line in box.ledger()) == {("start", gpu): 3 for gpu in range(4)}


def test_an_outsider_is_counted_named_and_left_alone(make_box):
    box = make_box([11264]).start()
    outsider = box.outsider(0, simjob(7168))
    until(lambda: box.status().gpus[0].outsiders, "the outsider to be seen")
    job = box.submit("--mem", "8G", *simjob(8000, 0.1))
    assert box.ended(box.submit("--mem", "3G", "--time", "1m", *simjob(3000, 0.1))).state == "succeeded"
    screen = " ".join(box.gpuq("status").stdout.split())
    assert f"{pwd.getpwuid(os.getuid()).pw_name}: simjob (pid {outsider.pid})" in screen
    assert f"Your simjob (pid {outsider.pid}) holds 7G of GPU 0 outside the queue" in screen
    assert box.show(job).state == "queued" and outsider.poll() is None
    outsider.kill()
    assert box.ended(job).state == "succeeded"


def test_an_idle_card_goes_before_a_busy_one_with_more_room(make_box):
    box = make_box([11264, 11264]).start()
    box.outsider(0, simjob(1000, util=100))
    box.outsider(1, simjob(4000, util=0))
    until(lambda: all(gpu.outsiders for gpu in box.status().gpus), "both to be seen")
    until(lambda: box.gpuq("check", "--quiet", "--mem", "4G").stdout == "1\n", "the load to be measured")
    assert cards_of(box, [box.queue(simjob(10), 4096), box.queue(simjob(10), 4096)]) == [(1,), (0,)]


def test_a_desktop_does_not_keep_a_whole_card_job_out(make_box):
    box = make_box([11264]).start()
    box.outsider(0, [*simjob(400, util=0), "--graphics"])
    until(lambda: box.status().gpus[0].outsiders, "the desktop to be seen")
    assert cards_of(box, [box.queue(simjob(10)), box.queue(simjob(10), 100)]) == [(0,), ()]


def test_several_cards_are_given_all_at_once_or_not_at_all(box):
    first = box.queue(simjob(100))
    pair, trio = box.queue(simjob(100), gpus=2), box.queue(simjob(100), gpus=3)
    assert cards_of(box, [first, pair, trio]) == [(0,), (2, 3), ()]
    box.gpuq("cancel", pair)
    assert box.on_gpu(trio).gpus == (1, 2, 3)


def test_a_job_with_no_gpu_starts_on_a_full_machine_and_sees_none(box):
    box.queue(simjob(100), gpus=4)
    job = box.submit("--gpus", "0", "sh", "-c", 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"')
    assert box.ended(job).state == "succeeded"
    assert box.log(job).startswith("[]\n")


def test_a_mixed_machine_honours_type_and_ids(make_box):
    box = make_box([11264, 24576, 11264]).start()
    jobs = [
        box.submit(*options, "--mem", "1G", "sleep", 600) for options in (["--gpu-type", "1080"], ["--gpu-ids", "2"])
    ]
    assert cards_of(box, [*jobs, box.queue(simjob(10), 20000)]) == [(0,), (2,), (1,)]


def test_check_needs_no_daemon_and_counts_reservations_when_there_is_one(make_box):
    box = make_box([11264, 11264])
    box.outsider(0, simjob(7000))
    assert box.gpuq("check", "--mem", "8G").stdout == "8G is free on GPU 1.\n"
    assert not box.processes("daemon")
    box.submit("--mem", "8G", "sleep", "600")
    assert "the most free is 4G" in box.refusal("check", "--mem", "8G", code=1)
    assert json.loads(box.gpuq("check", "--mem", "4G", "--json").stdout)["gpus"] == [0]


def test_a_drain_lets_running_jobs_finish_starts_none_and_outlives_the_daemon(box):
    running = box.queue(GATED)
    box.gpuq("drain", "--reason", "new driver")
    box.gpuq("daemon", "stop")
    waiting = box.submit("true")
    (box.work / "go").touch()
    assert box.ended(running).state == "succeeded"
    assert "drained: new driver" in box.gpuq("status").stdout and box.show(waiting).state == "queued"
    box.gpuq("resume")
    assert box.ended(waiting).state == "succeeded"
    box.gpuq("drain", "0,1", "2", "--reason", "fans")
    assert box.show(box.queue(["true"])).gpus == (3,)
    assert [gpu.unavailable for gpu in box.status().gpus] == ["drained: fans"] * 3 + [None]


def test_two_personal_daemons_do_not_start_jobs_into_the_same_memory(make_box):
    first, second = make_box([11264]), make_box([11264])
    second.environment["LD_LIBRARY_PATH"] = first.environment["LD_LIBRARY_PATH"]
    second.configure(host={"shared_folder": str(first.folder / "shared")})
    holder = first.start().queue(["sleep", "600"], 8192)
    job = second.start().queue(["true"], 8192)
    assert second.show(job).state == "queued"
    assert [outsider.what for outsider in second.status().gpus[0].outsiders] == ["another queue"]
    first.gpuq("cancel", holder)
    assert second.ended(job).state == "succeeded"


def test_junk_and_unlocked_files_in_the_shared_folder_are_ignored(make_box):
    box = make_box([11264]).start()
    shared, uuid = box.folder / "shared", box.status().gpus[0].uuid
    (shared / "dead.json").write_text(json.dumps({"reservations": [{"gpus": [uuid]}]}))
    (shared / "junk").write_bytes(b"\xff" * 100)
    os.mkfifo(shared / "fifo")
    assert box.ended(box.queue(["true"])).state == "succeeded"
