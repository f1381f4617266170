"""gpuq clean."""

import json
import os
import time
from pathlib import Path


def test_clean_removes_only_what_is_old_and_not_needed(box):
    project, logs = box.work / "project", box.home.log_folder
    project.mkdir()

    def submit(version, *options):
        (project / "train.py").write_text(f"{version}")
        script = f'#!/bin/sh\n#SBATCH -o /dev/null\necho {version}; echo kept > "$GPUQ_SNAPSHOT/model.pt"\n'
        (project / "job.sh").write_text(script)
        job = box.submit("--snapshot", *options, "job.sh", cwd=project)
        return job if options else box.ended(job).id

    submit("ended")
    held = submit("held", "--hold")
    plain = box.ended(box.queue(["echo", "plain"])).id
    reporting = box.ended(box.queue(["sh", "-c", "seq 1000; echo gpuq-result loss=0.5"])).id
    running = box.queue(["sh", "-c", "echo quiet; sleep 600"])
    box.printed(running, "quiet")
    (logs / "notes.txt").touch()
    (logs / "77.log").symlink_to(project / "train.py")
    (logs / "calls/abandoned").mkdir(parents=True)
    long_ago = time.time() - 90 * 86400
    for path in [*logs.rglob("*")]:
        os.utime(path, (long_ago, long_ago), follow_symlinks=False)

    def files():
        return {path.relative_to(logs) for path in logs.rglob("*")}

    before = files()
    assert [line.split()[0] for line in box.gpuq("clean").stdout.splitlines()[2:]] == ["Executors'", "Nothing"]
    shown = box.gpuq("clean", "--older-than", "0.01s").stdout
    assert "Script copies" in shown and "Snapshots" in shown and files() == before
    assert "Freed" in box.gpuq("clean", "--older-than", "0.01s", "--yes").stdout
    assert {Path(f"{plain}.log"), Path("calls/abandoned")} <= before - files()
    assert {Path(f"{running}.log"), Path("notes.txt"), Path("77.log")} <= files()
    assert [path.read_text() for path in logs.glob("snapshots/*/code/train.py")] == ["held"]
    assert len(list(logs.glob("scripts/*"))) == len(list(logs.glob("snapshots/*/code/model.pt"))) == 1
    assert json.loads(box.gpuq("compare", reporting, "--json").stdout)["jobs"][0]["loss"] == 0.5
    assert box.gpuq("clean", "--older-than", "0.01s").stdout.startswith("Nothing")
    box.gpuq("release", held)
    assert box.ended(held).state == "succeeded"
