"""`gpuq top` and `status --watch` on a terminal."""

import os
import signal

from tests.box import GPUQ, simjob, until
from tests.views.viewers import Terminal

DOWN, ENTER = "\x1b[B", "\r"
WHEEL_DOWN, CLICK_LAST_ROW = "\x1b[<65;10;23M", "\x1b[<0;10;23M\x1b[<0;10;23m"


def test_top_opens_holds_cancels_and_reruns_jobs(make_box):
    box = make_box([11264], jobs={"grace": "1s"}).start()
    noisy = r"printf 'epoch 1\r\033[31mepoch 2\033]0;stolen\007\n'; exec simjob --mib 1550 --spike-mib 0 --seconds 600"
    running, waiting = box.queue(["sh", "-c", noisy], name="[red]first"), box.queue(simjob(100), name="second")
    with Terminal(box, GPUQ, "top") as top:
        top.shows(r"\[red\]first .* GPU 0")
        top.shows("second .* queued #1 needs a whole GPU")
        assert b"waiting" in top.written.partition(b"quit")[0], "the first frame is a whole one"
        top.type(ENTER)
        top.shows(r"GPU 0 memory  peak 2G")
        top.shows(r"(?m)^epoch 2\\x1b\]0;stolen")
        top.type(ENTER + DOWN + "h")
        top.shows("second .* held")
        top.type("c")
        top.shows(f"Cancel .* job {waiting} ")
        top.type("nh")
        top.shows("second .* queued")
        top.type("kcy")
        assert box.ended(running).state == "cancelled"
        top.shows("first .* cancelled")
        top.type("ry")
        top.shows(f"Queued again as {waiting + 1}")
        top.type("q")
        assert top.exit_code() == 0
    assert b"\x1b]0;stolen" not in top.written


def test_top_scrolls_with_the_mouse_and_reaches_jobs_that_it_did_not_list_at_first(make_box):
    box = make_box([11264]).start()
    box.gpuq("drain")
    for number in range(40):
        box.queue(["true"], name=f"waits-{number}")
    with Terminal(box, GPUQ, "top") as top:
        top.shows("waits-0 ")
        until(lambda: top.type(WHEEL_DOWN) or "waits-39" in top.text, "the last job to scroll into view")
        top.type(CLICK_LAST_ROW)
        top.type(CLICK_LAST_ROW)
        top.shows(r"Job \d+ +waits-3\d")


def test_top_filters_by_user_and_cannot_touch_others_jobs(lab):
    lab.submit("--name", "theirs", "--mem", "1G", *simjob(500), user="nobody")
    lab.queue(simjob(500), 1024, name="roots")
    with Terminal(lab, GPUQ, "top", user="daemon") as top:
        top.shows("2 running")
        top.type("u")
        top.shows("nobody: 1 running")
        top.shows("^(?s:(?!.*roots))")
        top.type("c")
        top.shows("You cannot cancel nobody's job 1")
        top.type("r")
        top.shows("You cannot rerun nobody's job 1")
        assert b"Press y" not in top.written
        top.type(ENTER)
        top.shows("can read its log")
        assert "Command" not in top.text
        lab.configure(host={"admin_group": "daemon"})
        top.type("cy")
        assert lab.ended(1).state == "cancelled"


def test_top_stays_live_when_a_log_opens_and_cannot_be_read(box):
    job = box.queue(["true"], name="first")
    log = box.ended(job).log
    os.unlink(log)
    os.symlink("/proc/self/mem", log)  # reading it fails as on a broken disk
    with Terminal(box, GPUQ, "top") as top:
        top.shows("first")
        top.type(ENTER)
        top.shows("cannot be read")
        box.queue(simjob(500))
        top.shows("1 running")


def test_a_narrow_top_marks_what_it_cuts_and_still_says_how_to_quit(make_box):
    box = make_box([11264]).start()
    box.queue(simjob(500))
    box.queue(["true"], name="second")
    with Terminal(box, GPUQ, "top", columns=50) as top:
        top.shows(r"(?m)second .* queued #1 needs .*…$")
        top.shows("enter open .*q quit")


def test_live_views_work_with_no_daemon_and_follow_one_that_comes(make_box):
    box = make_box()
    box.outsider(2, simjob(3000))
    with Terminal(box, GPUQ, "top") as top, Terminal(box, GPUQ, "status", "--watch") as watch:
        for screen in (top, watch):
            screen.shows(r"simjob \(pid \d+\) 2.9G")
            screen.shows("The daemon is not running")
        assert not box.processes("daemon")
        box.start().queue(simjob(500), name="arrives")
        top.shows("arrives")
        watch.shows("arrives")
        box.kill("daemon")
        top.shows("no daemon")
        box.start()
        top.shows("arrives")
        watch.process.send_signal(signal.SIGINT)
        top.type("\x03")
        assert (watch.exit_code(), top.exit_code()) == (0, 0)


def test_live_views_refuse_a_pipe(make_box):
    box = make_box()
    assert "needs a terminal" in box.refusal("top")
    assert "needs a terminal" in box.refusal("status", "--watch")


def test_the_keys_and_the_mouse_move_the_highlight_and_a_second_click_opens_the_job(box):
    box.gpuq("drain")
    for number in range(1, 13):
        box.queue(["true"], name=f"run-{number}")
    with Terminal(box, GPUQ, "top") as top:

        def highlighted():
            top.drain()
            rows = [y for y in range(1, 24) if all(top.screen.buffer[y][x].reverse for x in range(80))]
            return [top.screen.display[y].split()[2] for y in rows]

        def click(name):
            y = next(y for y, line in enumerate(top.text.splitlines(), 1) if f" {name} " in line)
            top.type(f"\x1b[<0;20;{y}M\x1b[<0;20;{y}m")

        until(lambda: highlighted() == ["run-1"], "the first row to be chosen")
        top.type("j" * 11)
        until(lambda: highlighted() == ["run-12"] and " run-1 " not in top.text, "the list to scroll")
        click("run-10")
        until(lambda: highlighted() == ["run-10"], "the click to choose its row")
        click("run-10")
        top.shows("Job 10 +run-10")
