"""The dashboard in Chromium, used with the mouse and the keyboard."""

import re
import time

import pytest

from benchmarks.history import fill_queue
from gpuq.protocol import Cancel, Message
from tests.box import simjob, until
from tests.views.browser import CHROMIUM, Browser
from tests.views.viewers import Dashboard

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]

FINGER_PX = 24


@pytest.fixture
def browser():
    with Browser() as opened:
        yield opened
        assert opened.happened("Runtime.exceptionThrown") == []


def test_the_timeline_has_a_bar_for_each_run_in_the_ledger_and_each_opens_its_job(lab, browser):
    turns = [("daemon", 0.5), ("nobody", 3), ("daemon", 0.5), ("daemon", 8)]
    jobs = [lab.submit("--gpu-ids", 0, *simjob(500, seconds), user=user) for user, seconds in turns[:1]]
    for user, seconds in turns[1:]:
        jobs.append(lab.submit("--gpu-ids", 0, "--after", jobs[-1], *simjob(500, seconds), user=user))
    retried = lab.submit("--gpu-ids", 1, "--retries", 2, *simjob(500, 0.2, exit=1))
    lab.ended(retried), lab.ended(jobs[-1])
    lab.gpuq("daemon", "stop")  # what is drawn must be what was stored
    dashboard = Dashboard(lab.start())
    times = [line["t"] for line in lab.ledger() if line["gpus"] == [0]]
    until_s = int(time.time()) + 1

    browser.open(f"{dashboard.url}/timeline?last=120&until={until_s}")
    lane = browser.boxes("#gpu-0 .lane")[0]
    lines = sorted(browser.boxes("#gpu-0 .line"), key=lambda line: line["x"])
    drawn = [
        until_s - 120 * (lane["right"] - line[edge]) / lane["width"] for line in lines for edge in ("left", "right")
    ]
    assert drawn == pytest.approx(times, abs=2)
    attempts = [re.search(r"job \d+, simjob, attempt \d", words)[0] for words in browser.texts("#gpu-1 title")]
    assert sorted(attempts) == [f"job {retried}, simjob, attempt {number}" for number in (1, 2, 3)]

    for width in (1280, 360):
        for job, (user, _) in zip(jobs, turns, strict=True):
            browser.open(f"{dashboard.url}/timeline?last=hour", width)
            (place,) = [n for n, words in enumerate(browser.texts(".bar title")) if f"{user}: job {job}," in words]
            assert min(min(box["width"], box["height"]) for box in browser.boxes(".bar .box")) >= FINGER_PX
            if width < 600:
                assert f"{user}: job {job}, simjob" in browser.value("document.body.innerText")
            assert browser.follow(".bar .box", place) == f"/jobs/{job}"

    browser.open(f"{dashboard.url}/timeline?last=day")
    assert "until=" in browser.follow(".controls a", 0) and not browser.boxes(".bar")
    assert browser.follow(".controls a", 1) == "/timeline?last=day" and len(browser.boxes(".bar")) == 7
    assert browser.follow(".controls a", 1) == "/timeline?last=28800"
    browser.value("document.querySelector('[name=day]').value = '2024-02-29'")
    browser.follow("button")
    assert browser.texts("#period") == ["2024-02-29 00:00 to 2024-03-01 00:00"]


def test_every_job_can_be_reached_by_clicking(box, browser):
    box.gpuq("drain")
    singles = fill_queue(box, ["true"], 70)
    sweep = box.submit("--array", "1-60", "--name", "grid", "true")
    box.ask(Cancel(ids=tuple(singles[:15])), Message)
    dashboard = Dashboard(box)

    def listed():
        ids = list(map(int, browser.texts("td.subject .id")))
        while "Older →" in (links := browser.texts(".heading .controls a")):
            browser.follow(".heading .controls a", links.index("Older →"))
            ids += map(int, browser.texts("td.subject .id"))
        return sorted(ids)

    members = list(range(sweep + 1, sweep + 61))
    for link, expected in (
        ("header nav a[href='/jobs']", singles + members),
        ("#waiting a", singles[15:] + members),
        (".more a", singles[15:] + members),
        (".note a[href*=sweep]", members),
        (".owner a", singles + members),
    ):
        browser.open(dashboard.url + "/")
        browser.follow(link)
        assert listed() == expected, link
    browser.open(dashboard.url + "/jobs")
    browser.value("document.querySelector('[name=name]').focus()")
    browser.call("Input.insertText", text="TRU")
    browser.value("document.querySelector('[name=state]').value = 'cancelled'")
    browser.follow("button")
    assert listed() == singles[:15]


def test_a_refresh_loses_no_click_focus_or_selection_and_says_when_it_pauses(box, browser):
    box.gpuq("drain")
    job = box.queue(["true"], name="chosen")
    dashboard, link = Dashboard(box), f"a[href='/jobs/{job}']"
    browser.open(dashboard.url + "/")

    def push_down():
        box.queue(["true"], priority=1)
        return [str(box.status().waiting)]

    def asked():
        browser.value("0")  # which collects the events
        return len(browser.happened("Network.loadingFinished"))

    browser.value(f'document.querySelector("{link}").focus({{focusVisible: true}})')
    waiting = push_down()
    until(lambda: browser.texts("#waiting") == waiting, "the page to update while a link has the focus")
    assert browser.value("document.activeElement.getAttribute('href')") == f"/jobs/{job}"

    browser.value(f'getSelection().selectAllChildren(document.querySelector("{link}"))')
    until(lambda: "paused" in browser.value("document.body.innerText"), "the page to say that it has paused")
    waiting = push_down()
    assert browser.value("getSelection().toString()").endswith("chosen")
    browser.value("getSelection().removeAllRanges()")
    until(lambda: browser.texts("#waiting") == waiting, "the page to go on")
    assert "paused" not in browser.value("document.body.innerText")

    browser.value("window.left = true")
    browser.mouse("mousePressed", link)
    (spot,), before = browser.boxes(link), asked()
    push_down()
    until(lambda: asked() >= before + 2, "two refreshes under the pressed button")
    assert browser.boxes(link) == [spot]
    browser.mouse("mouseReleased", link)
    assert browser.arrival() == f"/jobs/{job}"


def test_names_and_numbers_can_be_read_at_every_width(box, browser):
    names = [f"resnet50-imagenet-warmup-cosine-weight-decay-0.0001-batch-256-seed-{seed}" for seed in (1, 2)]
    for name in names:
        box.ended(box.queue(["true"], name=name))
    assert all(name[-6:] in box.gpuq("status").stdout for name in names)
    dashboard = Dashboard(box)
    clipped = "[...document.querySelectorAll('td')].filter(cell => cell.scrollWidth > cell.clientWidth + 1).length"
    # Any number is to stay whole, so the longest that a lab is likely to reach is put in each cell.
    lines = """[...document.querySelectorAll('.people td[data-label]')].map(cell => {
        cell.textContent = '12,345';
        const range = document.createRange();
        range.selectNodeContents(cell);
        return range.getClientRects().length;
    })"""
    for width in (360, 768, 1280):
        for path in ("/", "/jobs"):
            browser.open(dashboard.url + path, width)
            assert all(name in browser.value("document.body.innerText") for name in names)
            assert browser.value(clipped) == 0 and browser.value("document.documentElement.scrollWidth") == width
        browser.open(dashboard.url + "/people", width)
        assert set(browser.value(lines)) == {1} and browser.value("document.documentElement.scrollWidth") == width
