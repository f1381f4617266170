"""Saves a state folder of the present format, which every later gpuq must open whole.

Usage: python -m tests.formats.save NUMBER    once for each STATE_FORMAT; never over a saved one
"""

import json
import shutil
import sys
from pathlib import Path

from gpuq.scheduler.estimator import RunStats
from gpuq.store.attempt_queue import connect
from gpuq.store.records import PAST_RUNS
from tests.box import Box, simjob, until
from tests.pausing.jobs import STAND_IN, finish, goes_on, rests, training

SAVED = Path(__file__).parent
KEPT_VARIABLES = "GPUQ_HOME", "LD_LIBRARY_PATH", "XDG_STATE_HOME", "DOCKER_HOST"


def answers(box, last_id):
    """What `gpuq show --json` prints for each id."""
    return json.loads(json.dumps([box.show(any_id).model_dump() for any_id in range(1, last_id + 1)]))


def besides_jobs(box):
    """The bookings, what was learned from runs, and the report's counts."""
    (person,) = json.loads(box.gpuq("report", "--since", "3650d", "--json").stdout)["people"]
    with connect(box.home) as redis:
        runs = [RunStats.decode(text) for text in redis.lrange(PAST_RUNS, 0, -1)]
    return {
        "bookings": [[each.id, list(each.gpus), each.begins_at, each.ends_at] for each in box.status().bookings],
        "runs": [[run.signature.program, run.seconds, run.need_mib] for run in runs],
        "succeeded": person["succeeded"],
        "failed": person["failed"],
    }


def _interrupt_jobs(box, submit):
    """Leaves a job that was paused, and one that was preempted and then requeued."""
    shutil.copytree(STAND_IN, box.work / "code")
    paused = box.submit("python3", "code/train.py", *training("steps")[2:])
    goes_on(box, "steps")
    until(lambda: not box.gpuq("pause", paused, code=None).returncode, "the pause to be accepted")
    rests(box, paused)
    box.gpuq("release", paused)
    goes_on(box, "steps")
    assert finish(box, "steps", paused).paused_s

    lent = submit("--preemptible", "--signal", "USR1", "--time", "1h", "--continuations", "2", *simjob(1000))
    box.on_gpu(lent)
    box.ended(submit("true"))
    box.when(lent, lambda view: view.attempt == 2 and view.mem_mib, "to start again")
    box.gpuq("requeue", lent)
    box.when(lent, lambda view: view.attempt == 3 and view.mem_mib, "to start a third time")
    box.gpuq("cancel", lent)
    assert "preempted" in box.ended(lent).earlier[0]


def fill(box):
    """One of each kind of thing that is stored. Returns the id of the last, which still runs."""
    bare = {"PATH": f"{box.simgpu}/bin:/usr/bin:/bin"}
    box.environment = bare | {name: box.environment[name] for name in KEPT_VARIABLES}
    box.start()

    def submit(*arguments):
        return box.submit(*arguments, cwd="/")

    box.ended(submit("--mem", "4G", "--time", "2h", "--name", "café", *simjob(3000, 1.5)))
    box.ended(submit("--retries", "1", "--gpus", "0", "sh", "-c", "exit 3", "not UTF-8: \udcff"))
    box.ended(submit("--mem", "auto", "--sweep", "code=0,0,7", *simjob(2000, 0.5, exit="{code}")))
    box.gpuq("drain", "0", "1", "2", "--reason", "new fans")
    _interrupt_jobs(box, submit)
    box.gpuq("book", "--gpus", "1", "--begin", "365d", "--time", "2h")
    for name in ("first", "alike"):
        submit("--hold", "--name", name, "--singleton", "--begin", "365d", "echo", name)
    held = submit("--gpus", "2", "--priority", "5", "--ram", "1G", "true")
    box.gpuq("hold", held)
    sweep = submit("--after", held, "--array", "1-40", "--max-running", "2", "echo", "{index}")
    box.gpuq("cancel", sweep + 39)
    running = submit("--mem", "1G", "sh", "-c", f"until [ -e {box.work}/go ]; do sleep 0.05; done; exit 9")
    box.worker_of(running)
    return running


def main(name):
    target = SAVED / name
    target.mkdir()
    box = Box(history={"keep": "3650d"})
    try:
        running = fill(box)
        expected, others = answers(box, running - 1), besides_jobs(box)
        (target / "serial").write_text(box.status().gpus[0].uuid[-8:] + "\n")
        box.gpuq("daemon", "stop")
        (box.work / "go").touch()
        until(lambda: not box.processes(), "the last job to end with no daemon")
        private = target / "private"
        shutil.copytree(box.home.private, private, ignore=shutil.ignore_patterns("redis", "*.lock", "search*"))
        # As the one plain file that every supported Redis reads. Nothing was rewritten, so it is all there.
        (private / "redis").mkdir()
        (appended,) = box.home.redis.rglob("*.aof")
        shutil.copy(appended, private / "redis/appendonly.aof")
        (target / "config.toml").write_text('[history]\nkeep = "3650d"\n')
        (target / "answers.json").write_text(json.dumps(expected, indent=0) + "\n")
        (target / "besides-jobs.json").write_text(json.dumps(others) + "\n")
    finally:
        box.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
