"""Ids as people type them, a sweep's list of jobs, and habits from other queues."""

import json
import signal

import pytest

from gpuq.errors import Refused
from gpuq.models.request import Grid
from gpuq.protocol import Edit, Hold, Message
from gpuq.units import parse_ids
from tests.box import GATED, simjob, until


def test_ids_come_in_lists_and_ranges():
    assert parse_ids([" 3", "5,7", "007-9", "11, 12"]) == (3, 5, 7, 8, 9, 11, 12)


@pytest.mark.parametrize("text", ["7_0", "7_[1-3]", "7.0", "0", "-1", "9-7", "1-999999999999", "", "٣", "train"])
def test_what_only_looks_like_an_id_is_refused(text):
    with pytest.raises(Refused):
        parse_ids([text])


def test_habits_from_other_queues_are_answered(make_box):
    box = make_box()
    for typed, answer in {
        "squeue": "`gpuq status`",
        "kill 3": "`gpuq cancel`",
        "restart": "`gpuq daemon restart`",
        "restart 3": "`gpuq rerun`",
        "train.py": "`submit`",
        "status 14": "`gpuq show 14`",
        "cancel 7_0": "`gpuq show 7`",
        "cancel all": "--all",
        "show 1,2": "takes one",
        "submit --gres=gpu:1 true": "--gpus N",
        "submit --gpus 0,1 true": "--gpus 2 --gpu-ids 0,1",
        "statsu": "status",
    }.items():
        assert answer in box.refusal(*typed.split()), typed
    assert "--retries" in box.gpuq("help", "submit").stdout


def test_a_sweep_lists_its_failed_jobs_first_with_their_values(box):
    sweep = box.submit("--gpus", "0", "--sweep", "n=1..14", "sh", "-c", "exit $(({n} == 14 ? 3 : 0))")
    assert "1 failed" in box.gpuq("wait", sweep, code=1).stdout
    lines = box.gpuq("show", sweep).stdout.splitlines()
    assert lines[-13].split()[:4] == [str(sweep + 14), "failed", "(exit", "3)"] and lines[-13].endswith("n=14")
    assert lines[-1] == f"and 2 more: gpuq show {sweep} --all"
    jobs = json.loads(box.gpuq("show", sweep, "--all", "--json").stdout)["jobs"]
    assert [(job["id"] - sweep, job["values"]) for job in jobs] == [(n, f"n={n}") for n in range(1, 15)]


def test_a_sweep_is_shown_without_its_list_while_redis_stalls(box):
    sweep = box.queue(["true"], grid=Grid(parameters={"n": ("1", "2")}), held=True)
    box.queue(GATED)
    box.kill("redis", signal.SIGSTOP)
    (box.work / "go").touch()
    until(lambda: box.status().notices, "the notice")
    done = box.gpuq("show", sweep, "--json")
    shown = json.loads(done.stdout)
    assert (shown["counts"], shown["jobs"]) == ({"held": 2}, None) and "Redis does not answer" in done.stderr


def test_only_an_administrator_sees_others_values_or_clears_their_jobs(lab):
    lab.gpuq("drain")
    sweep = lab.submit("--sweep", "key=secret,private", "echo", "{key}", user="daemon")
    single, spared = lab.submit("true", user="daemon"), lab.submit("true", user="bin")
    assert "key=secret" in lab.gpuq("show", sweep).stdout
    assert "secret" not in lab.gpuq("show", sweep, "--json", user="bin").stdout
    assert "administrator" in lab.refusal("cancel", "--all", "--user", "daemon", user="bin")
    assert lab.gpuq("cancel", "--all", "--user", "Daemon").stdout == f"Cancelled job {single} and sweep {sweep}.\n"
    assert lab.show(spared).state == "queued"


def test_wait_says_that_a_job_is_held_and_can_give_up(box):
    job = box.queue(["true"], held=True)
    done = box.gpuq("wait", "--timeout", "0.2s", job, code=124)
    assert f"gpuq release {job}" in done.stderr and box.show(job).state == "held"


def test_a_long_list_of_alike_jobs_says_of_each_what_show_does(make_box):
    box = make_box([11264], limits={"requests_a_second": 10_000}).start()
    box.queue(simjob(500))
    ids = [box.queue(["true"], 8192, name=f"run-{number}") for number in range(60)]
    box.queue(["true"], 8192, grid=Grid(parameters={"n": ("1", "2")}))
    box.ask(Hold(ids=(ids[30],)), Message)
    box.ask(Edit.model_validate({"id": ids[40], "amendment": {"mem": 4096}}), Message)
    listed = [job for job in json.loads(box.gpuq("status", "--json").stdout)["jobs"] if not job["started_at"]]
    assert sorted(job["id"] for job in listed) == ids
    for job in listed:
        assert job.items() <= box.show(job["id"]).model_dump(mode="json").items()
    rows = [line.split() for line in box.gpuq("status", "--all").stdout.splitlines() if " run-" in line]
    assert {int(row[0]): row[3] for row in rows} == {job: f"run-{number}" for number, job in enumerate(ids)}


def test_a_name_works_where_an_id_does_and_an_ambiguous_one_changes_nothing(box):
    old = box.ended(box.queue(["echo", "old"], name="train")).id
    assert box.gpuq("logs", " TRAIN ").stdout.startswith("old\n")
    first, second = (box.queue(["true"], name="train", held=True) for _ in range(2))
    sweep = box.queue(["true"], name="lr {n}", grid=Grid(parameters={"n": tuple(map(str, range(50)))}), held=True)
    both = box.queue(["true"], name="a,b", grid=Grid(parameters={"n": ("1", "2")}), held=True)

    assert f"could be {second} (held), {first} (held): give the id" in box.refusal("cancel", sweep, "train")
    assert "names no job of yours" in box.refusal("cancel", sweep, "trian")
    assert [box.show(each).state for each in (first, second, sweep)] == ["held"] * 3
    assert box.gpuq("cancel", f"lr 49,{first}").stdout == f"Cancelled jobs {sweep + 50}, {first}.\n"
    follower = box.submit("--after", "train", "--after", "a,b", "true")
    assert box.show(follower).after == (second, both)
    assert box.gpuq("cancel", "lr*", "tr?in").stdout == f"Cancelled job {second} and sweep {sweep}.\n"
    assert f"{old} (succeeded" in box.refusal("show", "train")
