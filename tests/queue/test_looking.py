"""status, show and logs."""

import json
import os

import psutil

from tests.box import GATE, GPUQ, simjob, until


def test_status_fits_one_screen_with_ten_thousand_jobs_queued(box):
    box.outsider(3, simjob(2000))
    running = [box.submit("--mem", "8G", "--name", "a-long-name-" * 8, *simjob(6000)) for _ in range(4)]
    box.submit("--mem", "8G", "--array", "1-10000", "true")
    for _ in range(30):
        box.queue(["true"], 9000)
    for job in running:
        box.on_gpu(job)
    screen = box.gpuq("status").stdout
    lines = screen.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 80 and "\x1b" not in screen
    assert "5.9G of 8G" in screen and "0/10,000 succeeded" in screen and "and 20 more waiting" in screen
    assert "#" in box.gpuq("status", env={"PYTHONIOENCODING": "ascii"}).stdout

    listed = json.loads(box.gpuq("status", "--json").stdout)
    assert len(listed["jobs"]) == 34 and listed["counts"] == {"running": 4, "queued": 10030}
    gpu = listed["gpus"][3]
    assert (gpu["used_mib"], gpu["reserved_mib"], gpu["outside_mib"], gpu["room_mib"]) == (6000, 8192, 2000, 980)


def test_colour_is_for_terminals_and_yields_to_no_color(box):
    box.ended(box.queue(["true"]))
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}
    assert "\x1b[32m" in box.gpuq("status", env=terminal).stdout
    assert "\x1b[32m" not in box.gpuq("status", env=terminal | {"NO_COLOR": "1"}).stdout


def test_users_text_stays_text(box):
    program = box.work / "e\x1b[2J.sh"
    program.write_text("#!/bin/sh\n")
    program.chmod(0o755)
    jobs = [box.submit(program, "\x1b]0;title\a", "\udcff"), box.submit("--name", "[red]x[/] :tea:", "true")]
    box.gpuq("wait", *jobs)
    screens = box.gpuq("status").stdout + box.gpuq("show", jobs[0]).stdout
    assert "\x1b" not in screens and "\\x1b]0;title" in screens and "[red]x[/] :tea:" in screens


def test_ids_that_name_nothing_are_refused(box):
    assert "no job yet" in box.refusal("logs")
    for command in ("show", "logs", "wait", "cancel", "hold", "rerun"):
        assert "no job 7" in box.refusal(command, "7")
    for word in ("0", "seven", "9" * 30):
        box.refusal("show", word)


def test_logs_follow_a_job_from_before_its_start_to_its_end(box):
    box.gpuq("drain")
    job = box.submit("sh", "-c", f"echo one; {GATE}; echo two")
    follower = box.popen(GPUQ, "logs", "-f", job)
    assert "has not started: drained" in follower.stderr.readline()
    box.gpuq("resume")
    assert follower.stdout.readline() == "one\n"
    box.kill("daemon")
    (box.work / "go").touch()
    rest = follower.stdout.read().splitlines()
    assert (rest[0], follower.wait()) == ("two", 0) and "succeeded" in rest[-1]


def test_the_last_lines_of_a_huge_progress_log_come_with_flat_memory(box):
    job = box.queue(["true"])
    with open(box.ended(job).log, "r+b") as log:
        log.seek(2**30)
        log.write(b"".join(b"step %d\r" % step for step in range(100_000)) + b"a\r\nb\n")
    with (box.work / "tail").open("wb") as tail:
        box.gpuq("logs", job, "-n", "3", stdout=tail)
    assert (box.work / "tail").read_bytes() == b"step 99999\ra\r\nb\n"

    reader = box.popen(GPUQ, "logs", job)
    until(lambda: os.read(reader.stdout.fileno(), 2**20) and psutil.Process(reader.pid).io_counters().write_chars > 2e6)
    assert psutil.Process(reader.pid).memory_info().rss < 100 * 2**20
    reader.stdout.close()
    assert reader.stderr.read() == ""
