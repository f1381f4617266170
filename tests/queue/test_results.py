"""Results in logs, and the commands that work on many jobs: compare, logs, rerun, wait and cancel --signal."""

import csv
import json
import math
import os
import sys
from types import SimpleNamespace

import pytest

from gpuq.client.results import Pattern, sort_rows
from gpuq.errors import Refused
from gpuq.execution.figures import reported
from gpuq.execution.log import Log
from tests.box import GPUQ
from tests.queue.test_api import run


def test_the_last_report_of_each_name_counts_wherever_it_is_in_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuq.execution.figures.BLOCK", 97)
    lines = [b"gpuq-result early=1 loss=9", b"loss=8", *[b"gpuq-result steps=123456"] * 50, b"\xff" * 300]
    lines += [b"50%\r[INFO] gpuq-result loss = tensor(1e-8), val/acc=\x1b[1m-.5 bad=1.2.3 kind=info\r60% other=1\r"]
    lines += [b'    print(f"gpuq-result loss={loss}")', b"gpuq-result diverged=NaN"]
    (log := tmp_path / "log").write_bytes(b"\n".join(lines))
    with log.open("rb") as file:
        figures = reported(file)
    assert math.isnan(figures.pop("diverged"))
    assert figures == {"early": 1, "loss": 1e-8, "steps": 123456, "val/acc": -0.5}


def test_results_outlast_every_cut_of_a_long_log(tmp_path):
    command = SimpleNamespace(batch=None, output=str(path := tmp_path / "log"))
    log, filler = Log(SimpleNamespace(command=command, attempts=()), str(path)), b"step\n" * 150_000
    for line in (b"gpuq-result early=1 loss=9\n", b"gpuq-result loss=1e-8\n", b""):
        os.write(log.descriptor, filler + line + filler)
        log.keep_within(1)
    log.close()
    with path.open("rb") as file:
        assert reported(file) == {"early": 1, "loss": 1e-8}
    assert path.stat().st_size < 40_000 and path.read_text().count("gpuq-result") == 1


@pytest.mark.parametrize(
    ("text", "name", "figure"),
    [
        ("loss", "loss", 0.25),
        (" VAL  acc ", "VAL_acc", 91.5),
        ("time (s)", "time", 12),
        (r"val_loss=(\S+)", "val_loss", 3),
        (r"(epoch) (?P<n>\d+)", "n", 2),
        ("absent", "absent", None),
    ],
)
def test_a_pattern_is_a_label_or_a_regular_expression(text, name, figure):
    pattern = Pattern.parse(text)
    lines = ["epoch 1 loss: 0.5, val acc 91.5%", "epoch 2 {'loss': 0.25} val_loss=3, time (s): 12.", "loss is low"]
    assert (pattern.name, pattern.last_in(lines)) == (name, figure)


def test_rows_with_no_figure_go_last_either_way():
    rows = [{"id": place, "loss": value} for place, value in enumerate([None, 2, math.nan, 10, 0.5])]
    sort_rows(rows, "Loss", descending=True)
    assert [row["id"] for row in rows[:3]] == [3, 1, 4]
    with pytest.raises(Refused, match="id, loss"):
        sort_rows(rows, "lost", descending=False)


def test_a_sweep_is_compared_read_and_run_again(box):
    script = "echo step 1; test {n} = 2 && test ! -e fixed && exit 3; echo gpuq-result loss=-{n}e-9; printf 'acc: {n}'"
    sweep = box.submit("--name", "trial", "--sweep", "n=1..3", "--sweep", "tag==a", "sh", "-c", script + " #{tag}")
    single, good = box.queue(["test", "-e", "fixed"]), box.queue(["true"])
    box.gpuq("wait", sweep, single, good, code=1)

    rows = list(csv.DictReader(box.gpuq("compare", "trial", "--sort", "loss", "--csv").stdout.splitlines()))
    assert [(row["n"], row["tag"], row["loss"]) for row in rows] == [
        *[("3", "'=a", "-3e-09"), ("1", "'=a", "-1e-09"), ("2", "'=a", "")]
    ]
    table = box.gpuq("compare", sweep, "--pattern", "acc", "--sort", "acc").stdout.splitlines()
    assert [line.split()[:5] for line in table[:2]] == [
        ["Job", "n", "tag", "loss", "acc"],
        [str(sweep + 1), "1", "=a", "-1e-09", "1"],
    ]
    run(
        box,
        f"""
        assert [row["loss"] for row in gpuq.Sweep("trial").results()] == [-1e-9, None, -3e-9]
        assert gpuq.Job({sweep + 3}).results("acc") == dict(loss=-3e-9, acc=3)
        assert [job.id for job in gpuq.history(state="failed", since="1h")] == [{single}, {sweep + 2}]
        """,
    )
    lines = box.gpuq("logs", f"{sweep}-{single}").stdout.splitlines()
    assert [line for line in lines if "step" in line] == [f"{sweep + n}: step 1" for n in (1, 2, 3)]

    (box.work / "fixed").touch()
    again = [json.loads(line) for line in box.gpuq("rerun", "--failed", "--since", "1h", "--json").stdout.splitlines()]
    assert [(each["in_place_of"], each["size"]) for each in again] == [(sweep, 1), (single, None)]
    assert not box.gpuq("rerun", "--failed", "--since", "1h").stdout
    assert box.gpuq("rerun", "--failed", f"{sweep}-{good}").stdout.count("In place of") == 2
    assert "no job 999" in box.refusal("rerun", good, 999)


def test_a_shared_log_gives_no_job_the_results_of_another(box):
    report = ["sh", "-c", "echo gpuq-result id=$GPUQ_JOB_ID"]
    first, second = (box.ended(box.submit("--output", "out.log", *report)).id for _ in range(2))
    rows = json.loads(box.gpuq("compare", first, second, "--json").stdout)["jobs"]
    assert [row["result.id"] for row in rows] == [first, second]


SAVES = "import signal, time; signal.signal(10, lambda *_: print('saved')); print('ready'); time.sleep(600)"


def test_signals_following_several_logs_and_waiting_for_all(make_box):
    box = make_box([11264], jobs={"grace": "10m"}).start()
    held = box.queue(["true"], held=True)  # `wait` speaks of it, and so shows that it has begun
    wrapped = box.queue(["sh", "-c", 'trap "" TERM; "$0" -c "$1"; echo after', sys.executable, SAVES], retries=1)
    parent = box.queue([GPUQ, "submit", "sh", "-c", "sleep 0.3; echo child"])
    waiter, reader = box.popen(GPUQ, "wait", "--all"), box.popen(GPUQ, "logs", "-f", wrapped, parent)
    assert reader.stdout.readline() == f"{wrapped}: ready\n"
    assert waiter.stderr.readline().startswith("gpuq: nothing starts")
    box.gpuq("cancel", held)

    said = box.gpuq("cancel", "--signal", "usr1", wrapped, parent).stdout
    assert said == f"Sent SIGUSR1 to job {wrapped}. Nothing of job {parent} is running here.\n"
    assert reader.stdout.readline() == f"{wrapped}: saved\n" and box.show(wrapped).state == "running"
    assert "not a signal" in box.refusal("cancel", "--signal", "USR3", wrapped)
    box.gpuq("cancel", "--signal", "KILL", wrapped)
    assert (box.ended(wrapped).state, box.show(wrapped).attempt) == ("cancelled", 1)
    assert f"{parent}: Job {parent + 1}" in reader.communicate(timeout=60)[0]
    endings = [line.split()[1:3] for line in waiter.communicate(timeout=60)[0].splitlines()]
    assert endings[1:] == [[str(wrapped), "cancelled"], [str(parent), "succeeded"], [str(parent + 1), "succeeded"]]
    assert waiter.returncode
