"""What is kept, for how long, and what a bad record may cost."""

import json
import os
import subprocess

from gpuq.store.attempt_queue import connect
from gpuq.store.records import GRIDS, JOBS
from tests.box import until


def gone(box, job):
    return "no longer in the history" in box.gpuq("show", job, code=None).stderr


def test_history_and_environments_are_kept_only_as_long_as_configured(make_box):
    box = make_box(history={"keep_jobs": 2, "keep_environments": "1s"}).start()
    show = ["sh", "-c", "echo $TOKEN"]
    jobs = [box.ended(box.submit("--output", os.devnull, *show, env={"TOKEN": "hunter2"})).id for _ in range(2)]
    jobs.append(box.ended(box.submit(*show, env={"TOKEN": "hunter2"})).id)

    def erased():
        return (
            subprocess.run(["grep", "-rqD", "skip", "hunter2", box.home.private], capture_output=True).returncode == 1
        )

    until(erased, "the token to leave every file")
    assert "no longer in the history" in box.refusal("show", jobs[0])
    again = json.loads(box.gpuq("rerun", jobs[2], "--json", env={"TOKEN": "fresh"}).stdout)["id"]
    box.printed(again, "fresh")


def test_a_sweep_is_kept_for_as_long_as_any_of_its_jobs(make_box):
    box = make_box([11264], history={"keep_jobs": 2, "keep_environments": "1s"}).start()
    sweep = box.ended(box.submit("--array", "1-4", "test", "{index}", "-lt", "4")).id
    until(lambda: gone(box, sweep + 2), "the first two to be pruned")
    assert box.show(sweep).counts == {"succeeded": 3, "failed": 1}
    again = json.loads(box.gpuq("rerun", sweep, "--failed", "--json").stdout)
    assert again["size"] == 1
    box.ended(box.queue(["true"]))
    until(lambda: gone(box, sweep), "the sweep to go with its last job")


def test_a_sweep_that_is_pruned_between_two_reads_has_left_the_history(box):
    box.gpuq("drain")
    sweep = box.submit("--array", "1-100", "true")
    box.gpuq("cancel", sweep)
    box.kill("daemon")
    with connect(box.home) as redis:
        assert redis.hdel(GRIDS, sweep)  # what a reader finds if it has read the sweep just before it was pruned
    box.start()
    assert "no longer in the history" in box.refusal("rerun", sweep)
    assert gone(box, sweep + 100)


def test_long_commands_cannot_make_the_history_large(make_box):
    box = make_box(history={"keep_size": "1M", "keep_environments": "1s"}).start()
    jobs = [box.ended(box.queue(["true", *["x" * 100_000] * 3])).id for _ in range(6)]
    until(lambda: gone(box, jobs[2]), "the oldest to be pruned")
    assert box.show(jobs[3]).state == "succeeded"


def test_a_record_that_cannot_be_read_costs_only_its_own_job(box):
    box.gpuq("drain")
    bad, good = box.queue(["true"]), box.queue(["true"])
    box.kill("daemon")
    with connect(box.home) as redis:
        redis.hset(JOBS, bad, "{}")
    box.gpuq("resume")
    assert box.ended(good).state == "succeeded" and f"Record {bad} of" in box.home.daemon_log.read_text()
