"""Attempts are RQ jobs, and RQ's own `rq info` shows them truly."""

import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import rq
from rq.serializers import JSONSerializer

from gpuq.daemon.pool import SPARES
from gpuq.store.attempt_queue import KEEP_ENDED_S, SOCKET_NAME, RunQueue, connect
from tests.box import alive, until
from tests.formats.save import SAVED
from tests.queue.test_faults import gated, runs


@pytest.fixture
def redis(box):
    with connect(box.home) as connection:
        yield connection


def rq_info(box):
    url = f"unix://{box.home.redis / SOCKET_NAME}"
    child = box.popen(Path(sys.executable).with_name("rq"), "info", "--raw", "--url", url)
    stdout, stderr = child.communicate(timeout=60)
    assert child.returncode == 0 and not stderr, stderr
    return stdout


def shows(box, queued=0, executing=0, finished=0, failed=0, busy=0):
    """Waits until `rq info` shows one queue with these counts, and returns its lines about workers."""
    expected = [f"queue run {queued}, {executing} executing, {finished} finished, {failed} failed"]

    def workers_if_shown():
        lines = rq_info(box).splitlines()
        workers = [line for line in lines if line.startswith("worker ")]
        queues = [line for line in lines if line.startswith("queue ")]
        return queues == expected and sum(" busy " in line for line in workers) == busy and workers

    return until(workers_if_shown, f"{expected} and {busy} busy")


def fetch(redis, attempt_id):
    return rq.job.Job.fetch(attempt_id, redis, JSONSerializer)


def test_rq_info_follows_attempts_and_workers(box, redis):
    ended = [box.ended(box.queue([command])).id for command in ("true", "true")]
    ended.append(box.ended(box.queue(["false"], retries=1)).id)
    running, cancelled = box.queue(gated()), box.queue(gated())
    until(lambda: len(runs(box)) == 2, "two to run")
    box.gpuq("cancel", cancelled)
    workers = shows(box, executing=1, finished=2, failed=3, busy=1)

    (busy,) = (line for line in workers if " busy " in line)
    assert f" {box.worker_of(running).pid})" in busy and fetch(redis, f"{running}-1").worker_name in busy
    assert any(" idle " in line for line in workers)
    counts = [re.search(r"(\d+) finished, (\d+) failed", line).groups() for line in workers]
    assert [sum(map(int, column)) for column in zip(*counts, strict=True)] == [2, 3]
    statuses = [fetch(redis, f"{job}-1").get_status() for job in (*ended, running, cancelled)]
    assert statuses == ["finished", "finished", "failed", "started", "stopped"]
    assert box.worker_of(running).num_threads() == 1


@pytest.mark.extended
def test_a_job_that_runs_for_weeks_is_never_abandoned(box, redis):
    job = box.queue(gated())
    shows(box, executing=1, busy=1)
    year_s = 365 * 86400
    RunQueue(redis).queue.started_job_registry.cleanup(time.time() + year_s)
    shows(box, executing=1, busy=1)
    assert all(redis.ttl(key) == -1 or redis.ttl(key) > year_s for key in redis.keys("rq:*"))
    (box.work / "go").touch()
    shows(box, finished=1)
    assert runs(box) == [job]


def test_a_job_and_its_worker_stay_listed_through_restarts(box):
    job = box.queue(gated())
    worker = box.worker_of(job)
    box.gpuq("daemon", "stop")
    box.start()
    box.kill("redis")
    box.ended(box.queue(["true"]))
    shows(box, executing=1, finished=1, busy=1)
    (box.work / "go").touch()
    assert not any(f" {worker.pid})" in line for line in shows(box, finished=2))


def test_a_new_daemon_starts_no_worker_for_a_job_that_has_one(box):
    for job in [box.queue(gated()) for _ in range(3)]:
        box.worker_of(job)
    box.gpuq("daemon", "restart")
    box.ended(box.queue(["true"]))
    (template,) = box.processes("template")
    until(lambda: len(template.children()) <= 1 + SPARES, "workers for only the new job, and spares")


def test_the_job_of_a_killed_worker_is_executing_until_it_is_gone(box):
    box.worker_of(box.queue(gated())).kill()
    shows(box, executing=1)
    (box.work / "go").touch()
    shows(box, failed=1)


def test_a_job_that_ends_while_redis_is_dead_is_counted(box):
    job = box.queue(gated())
    worker = box.worker_of(job)
    (daemon,) = box.kill("daemon", signal.SIGSTOP)  # or it would restart Redis at once
    box.kill("redis")
    (box.work / "go").touch()
    until(lambda: not alive(worker.pid), "the worker to give up on Redis")
    daemon.resume()
    box.ended(box.submit("true"))
    shows(box, finished=2)
    assert "Traceback" not in box.home.daemon_log.read_text()


def test_an_attempt_is_queued_until_a_worker_takes_it(box, redis):
    box.ended(box.queue(["true"]))
    rq.suspension.suspend(redis)
    box.kill("worker")
    job = box.queue(["true"])
    shows(box, queued=1, finished=1)
    box.gpuq("cancel", job)
    shows(box, finished=1, failed=1)


def test_a_worker_calls_nothing_that_a_job_names(box, redis):
    rq.suspension.suspend(redis)
    box.kill("worker")
    job = box.queue(gated())
    until(lambda: redis.exists(f"rq:job:{job}-1"), "the RQ job")
    (daemon,) = box.kill("daemon", signal.SIGSTOP)  # or it would write the RQ job again
    queue, marker = RunQueue(redis).queue, box.work / "called"
    queue.enqueue_call("os.mkdir", [str(marker)], job_id="unknown")
    queue.enqueue_call("os.mkdir", [str(marker)], job_id=f"{job}-1", on_success=rq.Callback("os.abort"))
    rq.suspension.resume(redis)
    daemon.resume()
    worker = box.worker_of(job)
    (box.work / "go").touch()
    shows(box, finished=1)
    assert runs(box) == [job] and not marker.exists() and alive(worker.pid)


def test_the_daemon_removes_stale_entries_and_ended_attempts_expire(box, redis):
    job = box.ended(box.queue(["true"])).id
    shows(box, finished=1)
    assert 0 < redis.ttl(f"rq:job:{job}-1") <= KEEP_ENDED_S
    run_queue = RunQueue(redis)
    with redis.pipeline() as pipeline:
        run_queue.mark_executing(f"{job}-1", pipeline)  # as a worker that took it too late would
        pipeline.zadd(run_queue.queue.failed_job_registry.key, {"0-1": time.time() - 1})
        pipeline.execute()
    until(lambda: not run_queue.executing(), "the daemon's clean-up")
    assert not run_queue.queue.failed_job_registry.get_job_count(cleanup=False)
    shows(box, finished=1)


def test_jobs_that_wait_for_the_scheduler_cost_rq_nothing(box, redis):
    box.gpuq("drain")
    sweep = box.submit("--array", "1-2000", "true")
    box.gpuq("hold", *range(sweep + 1001, sweep + 2001))
    box.gpuq("cancel", *range(sweep + 901, sweep + 1901))
    assert box.show(sweep).counts == {"queued": 900, "held": 100, "cancelled": 1000}
    assert not redis.keys("rq:job:*") and not redis.keys("rq:queue:*")


def test_format_1_state_loses_its_waiting_queue(make_box):
    box = make_box()
    shutil.copytree(SAVED / "1", box.home.folder, dirs_exist_ok=True)
    box.home.folder.chmod(0o700)
    assert b"rq:queue:waiting" in (box.home.redis / "appendonly.aof").read_bytes()
    box.start()
    shows(box, failed=1)  # job 49, which ended while no daemon ran
    with connect(box.home) as redis:
        assert redis.keys("rq:job:*") == [b"rq:job:49-1"]
