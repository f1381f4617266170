"""Code that is edited while its job waits, with and without --snapshot."""

import os
import sys
import time
from pathlib import Path

import pytest

from gpuq.errors import Refused
from gpuq.submission import snapshots
from tests.box import FOREVER

TRAIN = """import pathlib, lib.model
print("old", lib.model.SIZE, (pathlib.Path(__file__).parent / "data/set.csv").read_text())
pathlib.Path("result").touch()
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def edited_while_waiting(box, project, edits, *arguments):
    gate = box.queue(["true"], gpus=0, held=True)
    job = box.submit("--gpus", "0", "--after-any", gate, *arguments, cwd=project)
    write(project, edits)
    box.gpuq("cancel", gate)
    return job


def test_show_and_the_log_tell_of_an_edit_but_not_of_the_fix_before_a_rerun(box, project):
    write(project, {"train.py": "print('old')", "same.yaml": "a: 1"})
    edits = {"train.py": f"import time; print('new'); time.sleep({FOREVER})", "same.yaml": "a: 1"}
    job = edited_while_waiting(box, project, edits, sys.executable, "train.py", "--config=same.yaml")
    note = "train.py changed while the job waited; the job runs the new version (--snapshot keeps the old)"
    assert box.printed(job, "new\n") == f"gpuq: {note}\nnew\n"
    box.when(job, lambda view: view.notes == (note,), "to have its note")
    box.gpuq("cancel", job)
    assert box.ended(job).notes == (note,)
    write(project, {"train.py": "print('fixed')"})
    again = box.ended(int(box.gpuq("rerun", "-q", job).stdout))
    assert again.notes == () and box.log(again.id).startswith("fixed\n")


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=["script", "module"])
def test_a_snapshot_runs_the_old_code_on_the_present_data(box, project, program):
    write(project, {"train.py": TRAIN, "lib/model.py": "SIZE = 1", "data/set.csv": "few"})
    edits = {"train.py": "print('new')", "lib/model.py": "SIZE = 2", "data/set.csv": "many"}
    job = edited_while_waiting(box, project, edits, "--snapshot", sys.executable, *program)
    assert box.ended(job).state == "succeeded" and box.log(job).startswith("old 1 many\n")
    assert (project / "result").exists()


def test_a_copy_that_a_job_has_changed_is_not_used_again(box, project):
    write(project, {"run.sh": 'cd "$GPUQ_SNAPSHOT"; cat a.yaml; pwd; echo more >>"$FILE"', "a.yaml": "a: 1\n"})

    def run(written):
        job = box.submit("--gpus", "0", "--snapshot", "sh", "run.sh", cwd=project, env={"FILE": written})
        box.ended(job)
        return box.log(job).splitlines()[:2]

    first, second, third = run("a.yaml"), run("result"), run("result")
    assert second[0] == "a: 1" and second[1].endswith("/code") and second[1] != first[1] and third == second


def test_a_snapshot_says_what_a_shell_will_read_in_place(box, project):
    write(project, {"train.py": "", "run.sh": "python3 train.py"})
    done = box.gpuq("submit", "--gpus", "0", "--snapshot", "bash", "run.sh", cwd=project)
    assert '"$GPUQ_SNAPSHOT/train.py"' in done.stderr


def test_a_word_that_cannot_be_a_path_fails_the_job_and_not_its_worker(box):
    command = box.request(["echo", "\ud800", "a\0b"]).command.but(snapshot=str(box.work))
    assert box.ended(box.queue(["echo"], gpus=0, command=command)).reason == "not-started"


def test_a_snapshot_is_bounded(tmp_path):
    write(tmp_path, {f"project/{number}.py": "#" * 2**20 for number in range(snapshots.MAX_MIB + 1)})
    with pytest.raises(Refused, match="too much for --snapshot"):
        snapshots.take(str(tmp_path / "project"), frozenset(), tmp_path)


def test_cleaning_up_spares_open_jobs_and_whatever_a_job_wrote(tmp_path):
    project, store, copies = tmp_path / "project", tmp_path / "store", {}
    store.mkdir()
    for job in (1, 2, 3, 4):
        write(project, {"train.py": f"print({job})", "weights.bin": "kept"})
        copies[job] = Path(snapshots.take(str(project), frozenset(), store))
        snapshots.mark_used(str(copies[job]), job)
    (copies[2] / "result").write_text("precious")
    (copies[2] / "draft").write_text("saved over the link")
    (copies[2] / "draft").replace(copies[2] / "weights.bin")
    for job in (1, 2, 3):
        os.utime(copies[job].parent, (0, time.time() - snapshots.KEEP_S - 1))
    snapshots.clean_up(store, lambda job: job == 3)
    assert not copies[1].parent.exists() and sorted(os.listdir(copies[2])) == ["result", "weights.bin"]
    assert all((copies[job] / "weights.bin").read_text() == "kept" for job in (3, 4))
