"""A job's folder, program and log: out of reach, shared with another job, or endless."""

import subprocess
from pathlib import Path

import pytest

from tests.box import GATE, until

WAITS = "it starts when that is over"


@pytest.fixture
def small_disk(box):
    disk = box.work / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4M", "none", disk], capture_output=True).returncode:
        pytest.skip("a small disk takes the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def meets_trouble(box, job):
    return box.when(job, lambda view: WAITS in (view.message or ""), "to meet its trouble").message


@pytest.mark.parametrize("part", ["folder", "program", "log"])
@pytest.mark.extended
def test_jobs_wait_for_what_is_out_of_reach_and_hold_nobody_up(box, part):
    places = {name: box.work / name for name in ("folder", "program", "log")}
    for place in places.values():
        place.mkdir()
    program = places["program"] / "train"
    program.write_text("#!/bin/sh\necho ran $GPUQ_ATTEMPT\n")
    program.chmod(0o755)
    box.gpuq("drain")
    options = "--output", places["log"] / "{id}.log"
    job = box.submit(*options, program, cwd=places["folder"])
    sweep = box.submit(*options, "--array", "1-40", program, "{index}", cwd=places["folder"])
    dependant = box.submit("--after", job, "true")
    places[part].rename(box.work / "away")
    box.gpuq("resume")
    assert str(places[part]) in meets_trouble(box, job)
    assert box.ended(box.submit("--gpus", "4", "true")).state == "succeeded"
    box.gpuq("daemon", "restart")
    meets_trouble(box, job)

    (box.work / "away").rename(places[part])
    assert [box.ended(each).state for each in (job, sweep, dependant)] == ["succeeded"] * 3
    assert box.log(job).startswith("ran 1\n") and box.log(job).count("gpuq: job") == 1


@pytest.mark.extended
def test_a_sweep_whose_folder_stays_away_fails_whole_and_a_waiting_job_can_be_cancelled(box):
    folder = box.work / "folder"
    folder.mkdir()
    box.gpuq("drain")
    job, sweep = box.submit("true", cwd=folder), box.submit("--array", "1-100", "echo", "{index}", cwd=folder)
    folder.rmdir()
    box.gpuq("resume")
    meets_trouble(box, job)
    box.gpuq("cancel", job)
    assert box.ended(job).state == "cancelled"
    box.configure(jobs={"start_patience": "1s"})
    assert box.ended(sweep).counts["failed"] == 100 and box.show(sweep + 100).reason == "not-started"


def test_a_job_waits_while_the_disk_under_its_log_is_full(box, small_disk):
    (small_disk / "filler").write_bytes(bytes(4 << 20))
    job = box.submit("--output", small_disk / "out", "echo", "result")
    assert "No space left" in meets_trouble(box, job)
    (small_disk / "filler").unlink()
    assert box.ended(job).state == "succeeded" and "result" in box.log(job)


def test_an_endless_log_keeps_its_start_and_its_end(make_box):
    box = make_box(jobs={"log_limit": "1M"})
    job = box.submit("sh", "-c", f"echo first; seq 500000; {GATE}; seq 400000; echo last")
    assert "500000" in box.printed(job, "lines are left out here")
    (box.work / "go").touch()
    log = Path(box.ended(job).log).read_text()
    assert log.startswith("first\n1\n") and "400000\nlast\n" in log and len(log) < 1 << 20 and "\0" not in log


def test_no_job_loses_its_output_to_another_with_the_same_log(box):
    out = box.work / "out"
    out.write_text("stale\n")
    first = box.submit("--output", out, "sh", "-c", f"echo one; {GATE}; echo three")
    until(lambda: out.read_text() == "one\n", "the first job's output")
    box.ended(box.submit("--output", out, "echo", "two"))
    (box.work / "go").touch()
    box.ended(first)
    box.ended(box.submit("--output", out, "echo", "four"))
    assert out.read_text().startswith("four\n")
    kept = (box.work / f"out.job-{first}").read_text().splitlines()
    assert [line for line in kept if not line.startswith("gpuq:")] == ["one", "two", "three"]


def test_two_jobs_that_write_one_file_are_both_told(box):
    holds = f"exec 3>> {{}}; {GATE}"
    one, two, apart = (box.submit("sh", "-c", holds.format(name)) for name in ("result", "result", "other"))
    for job in (one, two):
        box.when(job, lambda view: view.notes, "to be told")
    (box.work / "go").touch()
    for job, other in ((one, two), (two, one)):
        note = f"job {other} had {box.work}/result open for writing"
        assert note in box.ended(job).notes[0] and note in box.log(job)
    assert not box.ended(apart).notes


def test_status_and_doctor_name_the_job_that_fills_a_disk(box, small_disk):
    box.submit("sleep", "600")
    job = box.submit("sh", "-c", f"exec 3> {small_disk}/dump; head -c 4000k /dev/zero >&3; sleep 600")
    (notice,) = until(lambda: box.status().notices, "a notice")
    assert f"job {job} is writing 4M to {small_disk}" in notice
    assert f"job {job} is writing" in box.gpuq("doctor", code=None).stdout
