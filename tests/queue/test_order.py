"""A job never runs before what it depends on, also after a rerun or an edit."""

import re
import shlex

import pytest

from tests.box import Box

# Fails until the file exists, and then runs until the file is no longer empty.
TRAIN = "sh", "-c", 'test -e "$0" || exit 1; until test -s "$0"; do sleep 0.02; done'


@pytest.fixture(scope="module")
def box():
    shared = Box().start()
    yield shared
    assert "Traceback" not in shared.close()


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def queue(box, *argv, **fields):
    return box.queue(list(map(str, argv)), gpus=0, **fields)


def rerun(box, *arguments):
    return [int(word) for word in box.gpuq("rerun", "-q", *arguments).stdout.split()]


def follow_advice(box, refusal, which=0):
    return int(box.gpuq(*shlex.split(re.findall("`gpuq (.*?)`", refusal)[which]), "-q").stdout)


def test_a_rerun_is_refused_until_what_it_needs_is_rerun_and_then_follows_that(box, gate):
    train = queue(box, *TRAIN, gate)
    evaluate = box.ended(queue(box, "true", after=(train,))).id
    assert box.ended(follow_advice(box, box.refusal("rerun", evaluate), 1)).state == "succeeded"
    second = box.ended(follow_advice(box, box.refusal("rerun", evaluate))).id
    refusal = box.refusal("rerun", evaluate)
    assert f"whose rerun {second} failed" in refusal
    gate.touch()
    third = follow_advice(box, refusal)
    box.gpuq("daemon", "restart")
    (again,) = rerun(box, evaluate)
    assert (box.show(again).state, box.show(again).after) == ("queued", (third,))
    gate.write_text("go")
    assert box.ended(again).state == "succeeded"


def test_a_rerun_follows_the_rerun_of_a_success_too_unless_given_other_ids(box):
    first, other = queue(box, "true"), queue(box, "true", held=True)
    job = box.ended(queue(box, "true", after_any=(first,))).id
    (second,) = rerun(box, first, "--after", other)
    assert box.show(*rerun(box, job)).message == f"after job {second}"
    view = box.show(*rerun(box, job, "--after-any", other))
    assert (view.after, view.after_any) == ((), (other,))


def test_one_command_reruns_all_that_was_cancelled_behind_a_job(box, gate):
    last, broken = queue(box, "true", held=True), queue(box, "false", held=True)
    train = queue(box, *TRAIN, gate, held=True)
    sweep = box.submit("--gpus", 0, "--after", train, "--array", "1-40", "echo", "{index}")
    box.gpuq("edit", last, "--after", sweep)
    needs_both = queue(box, "true", after=(train, broken))
    box.gpuq("cancel", queue(box, "true", after=(train,)))
    box.gpuq("release", train, broken)
    assert [box.ended(job).state for job in (last, broken)] == ["cancelled", "failed"]
    gate.touch()
    done = box.gpuq("rerun", "-q", train, "--dependents", "--name", "again", code=1)
    assert f"Job {needs_both} is left out" in done.stderr and f"`gpuq rerun {broken}`" in done.stderr
    new_train, new_sweep, new_last = map(int, done.stdout.split())
    assert (box.show(new_sweep + 40).after, box.show(new_last).after) == ((new_train,), (new_sweep,))
    assert box.show(new_last).name == "true"
    gate.write_text("go")
    assert box.ended(new_last).state == "succeeded"


def test_the_reruns_of_a_sweep_and_of_its_jobs_are_followed(box, gate):
    gate.with_name("gate1").write_text("go")
    sweep = box.submit("--gpus", 0, "--array", "1-3", *TRAIN, f"{gate}{{index}}")
    of_all, of_third = queue(box, "true", after=(sweep,)), queue(box, "true", after=(sweep + 3,))
    box.ended(of_all)
    assert f"`gpuq rerun {sweep} --failed`" in box.refusal("rerun", of_all)
    gate.with_name("gate2").touch()
    (failed_ones,) = rerun(box, sweep, "--failed")
    assert box.ended(failed_ones + 2).state == "failed"
    assert f"whose rerun {failed_ones + 2} failed" in box.refusal("rerun", of_third)
    gate.with_name("gate3").touch()
    (third,) = rerun(box, failed_ones + 2)
    assert box.show(*rerun(box, of_third)).after == (third,)
    assert box.show(*rerun(box, of_all)).after == (failed_ones + 1, third)
    (whole,) = rerun(box, sweep)
    assert box.show(*rerun(box, of_all)).after == (whole,)
    box.gpuq("cancel", "--all")


def test_a_slurm_dependency_is_followed(box):
    first = queue(box, "false")
    (box.work / "next.sh").write_text(f"#!/bin/sh\n#SBATCH --dependency=afterok:{first}\n")
    assert f"`gpuq rerun {first}` first" in box.refusal("rerun", box.ended(box.submit("next.sh")).id)


def test_edit_adds_dependencies_and_refuses_those_that_cannot_be_met(box):
    first, second = queue(box, "true", held=True), queue(box, "true", held=True)
    sweep = box.submit("--gpus", 0, "--after", first, "--array", "1-40", "echo", "{index}")
    box.gpuq("edit", sweep, "--after", second)
    for job, needed in ((first, first), (second, sweep), (second, sweep + 39), (sweep, sweep + 40)):
        assert "would wait for itself" in box.refusal("edit", job, "--after", needed)
    assert "whole sweep" in box.refusal("edit", sweep + 1, "--after", first)
    assert "write --after-any" in box.refusal("edit", first, "--after", box.ended(queue(box, "false")).id)
    assert "There is no job" in box.refusal("edit", first, "--after", 999999)
    box.gpuq("release", first)
    box.ended(first)
    assert box.show(sweep + 1).message == f"after job {second}"
    box.gpuq("daemon", "restart")
    assert box.show(sweep + 1).message == f"after job {second}"
    box.gpuq("cancel", second)
    assert box.ended(sweep).counts == {"cancelled": 40}
