"""Saves a state folder of the present format, which every later gpuq must open whole.

Usage: python -m tests.formats.save    once for each new FORMAT; never over a saved one
"""

import json
import shutil
from pathlib import Path

from gpuq.models.base import FORMAT
from tests.box import Box, simjob, until

SAVED = Path(__file__).parent


def answers(box, last_id):
    """What `gpuq show --json` prints for each id."""
    return json.loads(json.dumps([box.show(any_id).model_dump() for any_id in range(1, last_id + 1)]))


def fill(box):
    """One of each kind of thing that is stored. Returns the id of the last, which still runs."""
    bare = {"PATH": f"{box.simgpu}/bin:/usr/bin:/bin"}
    box.environment = bare | {name: box.environment[name] for name in ("GPUQ_HOME", "LD_LIBRARY_PATH")}
    box.start()

    def submit(*arguments):
        return box.submit(*arguments, cwd="/")

    box.ended(submit("--mem", "4G", "--time", "2h", "--name", "café", *simjob(3000, 1.5)))
    box.ended(submit("--retries", "1", "--gpus", "0", "sh", "-c", "exit 3", "not UTF-8: \udcff"))
    box.ended(submit("--mem", "auto", "--sweep", "code=0,0,7", *simjob(2000, 0.5, exit="{code}")))
    box.gpuq("drain", "0", "1", "2", "--reason", "new fans")
    held = submit("--gpus", "2", "--priority", "5", "--ram", "1G", "true")
    box.gpuq("hold", held)
    sweep = submit("--after", held, "--array", "1-40", "--max-running", "2", "echo", "{index}")
    box.gpuq("cancel", sweep + 39)
    running = submit("--mem", "1G", "sh", "-c", f"until [ -e {box.work}/go ]; do sleep 0.05; done; exit 9")
    box.worker_of(running)
    return running


def main():
    target = SAVED / str(FORMAT)
    target.mkdir()
    box = Box(history={"keep": "3650d"})
    try:
        running = fill(box)
        expected = answers(box, running - 1)
        box.gpuq("daemon", "stop")
        (box.work / "go").touch()
        until(lambda: not box.processes(), "the last job to end with no daemon")
        private = target / "private"
        shutil.copytree(box.home.private, private, ignore=shutil.ignore_patterns("redis", "*.lock"))
        # As the one plain file that every supported Redis reads. Nothing was rewritten, so it is all there.
        (private / "redis").mkdir()
        (appended,) = box.home.redis.rglob("*.aof")
        shutil.copy(appended, private / "redis/appendonly.aof")
        (target / "config.toml").write_text('[history]\nkeep = "3650d"\n')
        (target / "answers.json").write_text(json.dumps(expected, indent=0) + "\n")
    finally:
        box.close()


if __name__ == "__main__":
    main()
