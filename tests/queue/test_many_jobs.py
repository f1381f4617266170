"""Sweeps, dependencies, retries, hold, edit and rerun."""

import json

import pytest

from tests.box import GATE, GATED, until

RECORD = ["sh", "-c", 'echo "$#:$*" >> ran', "sh"]


def ran(box):
    return sorted((box.work / "ran").read_text().splitlines())


def test_a_sweep_runs_each_combination_with_values_as_single_arguments(box):
    sweeps = ["--sweep", "lr=0.1, a b;c", "--sweep", "seed=1..2"]
    sweep = box.submit(*sweeps, *RECORD, "{lr}", "--seed={seed}", "{other}")
    assert box.gpuq("wait", sweep).stdout == "Sweep 1 ended: 4/4 succeeded.\n"
    assert ran(box) == [f"3:{lr} --seed={seed} {{other}}" for lr in ("0.1", "a b;c") for seed in (1, 2)]


@pytest.mark.extended
def test_a_sweep_larger_than_its_window_runs_every_job_once_through_a_restart(box):
    sweep = box.submit("--array", "0-149", "--mem", "1G", *RECORD, "{index}")
    box.kill("daemon")
    box.gpuq("wait", sweep)
    assert ran(box) == sorted(f"1:{index}" for index in range(150))
    assert box.show(sweep + 150).argv[-1] == "149" and box.submit("true") == sweep + 151


def test_a_dry_run_lists_the_commands_and_queues_nothing(box):
    listed = box.gpuq("submit", "--dry-run", "--array", "08-10", "--sweep", "x=a b", "echo", "{x}", "{index}")
    assert listed.stdout == "echo 'a b' 08\necho 'a b' 09\necho 'a b' 10\n"
    assert not box.status().sweeps


def test_a_file_of_commands_may_come_from_windows_or_stdin(box):
    (box.work / "jobs.txt").write_bytes("\ufefftouch 'a b'\r\n\r\n# a comment\r\n  X=1; echo $X > c  \r\n".encode())
    box.gpuq("wait", box.submit("--file", "jobs.txt"), box.submit("--file", "-", input="touch d"))
    assert {path.name for path in box.work.iterdir()} >= {"a b", "c", "d"} and (box.work / "c").read_text() == "1\n"


def test_a_value_stays_one_argument_in_a_line_that_needs_a_shell(box):
    assert "$GPUQ_SWEEP_X" in box.refusal("submit", "--sweep", "x=a b", "--file", "-", input="echo {x} > out")
    box.gpuq("wait", box.submit("--sweep", "x=1", "--file", "-", input="echo {x} > out"))
    assert (box.work / "out").read_text() == "1\n"


def test_sweeps_that_cannot_be_meant_are_refused(box):
    for options, way_out in [
        (["--sweep", "lr=1,2"], "put {lr} in the command"),
        (["--sweep", "x"], "NAME=VALUES"),
        (["--sweep", "x=5..1"], "smaller number first"),
        (["--sweep", "x=0.1..0.5"], "with commas"),
        (["--sweep", "x=1", "--sweep", "x=2"], "one --sweep"),
        (["--sweep", "x=1..999999999999"], "smaller sweeps"),
        (["--sweep", "x=1..1000", "--array", "1-1000"], "limit of 200,000"),
        (["--array", "a-z"], "like 0-99"),
        (["--sweep", "x=1,2", "--output", "out"], "{id}"),
        (["--max-running", "2"], "--sweep"),
    ]:
        assert way_out in box.refusal("submit", *options, "echo", "{x}"), options


def test_a_sweep_is_bounded_held_edited_and_cancelled_by_its_one_id(box):
    sweep = box.submit("--array", "1-10000", "--max-running", "2", "--mem", "1G", "sleep", "600")
    assert box.show(sweep).counts == {"running": 2, "queued": 9998}
    box.gpuq("hold", sweep)
    box.gpuq("edit", sweep, "--max-running", "3", "--mem", "2G")
    box.gpuq("cancel", sweep + 5000)
    assert box.show(sweep).counts == {"running": 2, "held": 9997, "cancelled": 1}
    box.gpuq("release", sweep)
    assert box.when(sweep + 3, lambda view: view.state == "running", "to start").reserved_mib == 2048
    box.gpuq("cancel", sweep)
    box.gpuq("wait", sweep, code=1)
    box.gpuq("daemon", "stop")
    assert json.loads(box.gpuq("show", sweep, "--json").stdout)["counts"] == {"cancelled": 10000}
    assert box.show(sweep + 9999).state == "cancelled" and not box.status().counts


def test_rerun_failed_repeats_only_those_with_new_resources(box):
    sweep = box.submit(
        "--array", "1-6", "sh", "-c", "echo ${TOKEN}{index} >> ran; [ -e fixed -o {index} -lt 5 ]", env={"TOKEN": "t"}
    )
    box.gpuq("wait", sweep, code=1)
    (box.work / "fixed").touch()
    again = int(box.gpuq("rerun", sweep, "--failed", "--mem", "2G", "--quiet").stdout)
    box.gpuq("wait", again)
    assert ran(box) == ["t1", "t2", "t3", "t4", "t5", "t5", "t6", "t6"] and box.show(again + 1).reserved_mib == 2048
    assert "Nothing of job" in box.refusal("rerun", again, "--failed")


def test_dependents_wait_and_those_that_can_never_run_say_why(box):
    good, bad = box.queue(GATED), box.queue(["sh", "-c", GATE + "; false"])
    after_good = box.submit("--after", good, "true")
    doomed = box.submit("--after", f"{good},{bad}", "--array", "1-100", "true")
    doomed_in_turn, anyway = box.submit("--after", doomed, "true"), box.submit("--after-any", bad, "true")
    assert box.show(after_good).message == f"after job {good}"
    box.kill("daemon")
    (box.work / "go").touch()
    box.gpuq("wait", after_good, anyway)
    assert box.ended(doomed).message == f"it was to run after job {bad}, which failed"
    assert box.ended(doomed_in_turn).reason == "dependency"
    assert "was cancelled: it was to run after" in box.gpuq("submit", "--after", bad, "true").stdout


@pytest.mark.timeout(180)
@pytest.mark.extended
def test_a_job_can_depend_on_a_thousand_and_a_chain_of_them_can_be_cancelled(box):
    box.gpuq("drain")
    chain = [box.queue(["true"], gpus=0)]
    for _ in range(999):
        chain.append(box.queue(["true"], gpus=0, after=(chain[-1],)))
    last = box.submit("--after-any", ",".join(map(str, chain)), "true")
    assert box.show(last).message == "after job 1 and 999 others"
    box.gpuq("cancel", chain[0])
    box.gpuq("resume")
    assert box.ended(last).state == "succeeded" and box.show(chain[-1]).reason == "dependency"


def test_retries_keep_every_attempts_log(box):
    line = "echo try $GPUQ_ATTEMPT; [ $GPUQ_ATTEMPT = 3 ]"
    enough, too_few = (box.submit("--retries", retries, "sh", "-c", line) for retries in (5, 1))
    assert (box.ended(enough).state, box.ended(too_few).state, box.show(too_few).attempt) == ("succeeded", "failed", 2)
    assert [line for line in box.log(enough).splitlines() if line.startswith("try")] == ["try 1", "try 2", "try 3"]


def test_priority_hold_and_edit_order_a_users_own_jobs(make_box):
    box = make_box([11264]).start()
    box.queue(GATED)
    held, edited, plain = (box.queue([*RECORD, name]) for name in ("held", "edited", "plain"))
    box.submit("--priority", "5", *RECORD, "urgent")
    box.gpuq("hold", held)
    box.gpuq("edit", edited, "--mem", "9G")
    assert "only its --time" in box.refusal("edit", 1, "--mem", "1G")
    assert "can never fit" in box.refusal("edit", plain, "--gpus", "2")
    (box.work / "go").touch()
    box.ended(plain)
    box.gpuq("release", held)
    box.ended(held)
    assert (box.work / "ran").read_text().split() == ["1:urgent", "1:edited", "1:plain", "1:held"]


def test_cards_kept_for_a_large_job_are_free_once_it_is_cancelled(box):
    box.submit("--time", "1h", "sleep", "600")
    large = box.submit("--gpus", "4", "--priority", "1", "true")
    small = box.submit("--time", "9h", "sleep", "600")
    assert f"kept for job {large}" in box.show(small).message
    box.gpuq("cancel", large)
    until(lambda: box.show(small).state == "running", "the cards to be freed")


def test_a_held_sweep_holds_its_retries_too(box):
    sweep = box.submit("--array", "1-1", "--retries", "3", "sh", "-c", GATE + "; false")
    box.gpuq("hold", sweep)
    (box.work / "go").touch()
    assert box.when(sweep + 1, lambda view: view.state == "held", "to be held").attempt == 1


def test_a_new_name_does_not_bring_a_new_time_limit(box):
    job = box.queue(GATED)
    box.configure(scheduling={"default_time": "1s"})
    box.gpuq("edit", job, "--name", "renamed")
    assert (box.show(job).name, box.show(job).resources.time_s) == ("renamed", None)


def test_a_running_jobs_retries_can_be_changed(box):
    more, fewer = (box.queue(["sh", "-c", GATE + "; false"], retries=retries) for retries in (0, 2))
    box.gpuq("edit", more, "--retries", "2")
    box.gpuq("edit", fewer, "--retries", "0")
    (box.work / "go").touch()
    assert (box.ended(more).attempt, box.ended(fewer).attempt) == (3, 1)
