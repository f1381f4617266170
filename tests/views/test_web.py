import os
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests.box import ROOT, simjob, until
from tests.views.browser import CHROMIUM, Browser
from tests.views.viewers import Dashboard

HOSTILE = ["<script>window.hacked=1</script>", '"><img src=x onerror="window.hacked=1">', "{{7*7}}" + "W" * 90]


def test_the_dashboard_shows_its_starters_jobs_as_it_would_a_strangers(box):
    runs = box.queue(["sh", "-c", "simjob --mib 500 --seconds 600 # secret-token"], name=HOSTILE[0])
    box.configure(jobs={"start_patience": "1s"})
    fails = box.queue(["./secret-program"], name="absent")
    dashboard = Dashboard(box)
    box.on_gpu(runs)
    assert "secret-program" in box.ended(fails).message
    for path in ("/", f"/jobs/{runs}", f"/jobs/{fails}", "/jobs", "/timeline", "/people?last=year", "/metrics"):
        status, page = dashboard.get(path)
        assert status == 200
        assert not [word for word in ("secret", str(box.folder), HOSTILE[0]) if word in page], path
    assert HOSTILE[0] in dashboard.words(f"/jobs/{runs}")
    assert "it could not be started" in dashboard.words(f"/jobs/{fails}")
    assert "hacked" not in dashboard.get("/metrics")[1]
    for path in ("/jobs/99", "/jobs/0", f"/jobs/{10**30}", "/people?last=ever", "/static/../pages.py"):
        assert dashboard.get(path)[0] == 404, path
    assert dashboard.get("/", method="POST")[0] == 405


def test_the_dashboard_keeps_to_loopback_and_its_own_names_and_needs_no_daemon(make_box):
    box = make_box()
    box.fault("no-power")
    dashboard = Dashboard(box, "--allow-host", "Wall.Example", start_new_session=True)
    assert {each.laddr.ip for each in psutil.Process(dashboard.process.pid).net_connections()} == {"127.0.0.1"}
    for host in ("localhost:9000", "[::1]:80", "wall.example"):
        assert dashboard.get("/", Host=host)[0] == 200, host
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "[", ""):
        assert dashboard.get("/metrics", Host=host)[0] in (400, 403), host

    assert "The daemon is not running" in dashboard.words("/") and "GPU 3" in dashboard.words("/")
    assert dashboard.get("/people")[0] == 503
    metrics = dashboard.metrics()
    assert metrics["gpuq_up",] == 0 and ("gpuq_gpu_temperature_celsius", "0") in metrics
    assert ("gpuq_gpu_power_watts", "0") not in metrics and ("gpuq_jobs", "queued") not in metrics
    assert "already in use" in box.refusal("web", "--port", dashboard.port)
    os.killpg(dashboard.process.pid, signal.SIGINT)  # as Ctrl-C does
    assert dashboard.process.communicate(timeout=20) == ("", "")


def test_commands_in_messages_are_set_as_code_and_stay_escaped(box):
    sweep = box.submit("--array", "1-2", "false")
    box.ended(sweep)
    box.gpuq("drain", "--reason", "`<b>`")
    dashboard = Dashboard(box)
    assert f"<code>gpuq rerun {sweep} --failed</code>" in dashboard.get(f"/jobs/{sweep}")[1]
    assert "<code>&lt;b&gt;</code>" in dashboard.get("/")[1]


def test_a_page_that_waits_for_redis_holds_up_neither_the_front_page_nor_the_metrics(box):
    dashboard = Dashboard(box)
    box.kill("redis", signal.SIGSTOP)
    with socket.create_connection(("127.0.0.1", dashboard.port)) as waiting:
        waiting.sendall(b"GET /people HTTP/1.0\r\nHost: localhost\r\n\r\n")
        for _ in range(3):  # the first could overtake it
            assert "GPU 3" in dashboard.words("/") and dashboard.metrics()["gpuq_up",] == 1
        box.kill("redis", signal.SIGCONT)
        assert b" 200 " in waiting.recv(100), "it had given up before the others were answered"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is in Debian's package prometheus")
def test_promtool_accepts_the_metrics_and_the_example(box):
    box.ended(box.queue(simjob(500, 0.2)))
    metrics = Dashboard(box).get("/metrics")[1]
    assert "gpuq_user_wait_seconds_bucket" in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    subprocess.run(["promtool", "check", "config", ROOT / "examples/prometheus.yml"], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_pages_in_chromium_are_inert_local_narrow_enough_and_live(box):
    jobs = [box.queue(simjob(500), name=name) for name in HOSTILE * 2]
    dashboard = Dashboard(box)
    box.on_gpu(jobs[1])
    with Browser() as browser:
        backgrounds = set()
        for path in ("/timeline", "/people", "/jobs", *(f"/jobs/{job}" for job in jobs[:3]), "/"):
            for width, scheme in ((360, "dark"), (1280, "light")):
                browser.open(dashboard.url + path, width, scheme=scheme)
                assert browser.value("document.documentElement.scrollWidth") == width, path
                assert browser.value("[window.hacked, document.querySelector('main img, main script')]") == [None] * 2
                backgrounds.add(browser.value("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
        words = browser.value("document.body.innerText")
        assert HOSTILE[0] in words and HOSTILE[1] in words and "{{7*7}}" in words
        assert browser.happened("Log.entryAdded") == browser.happened("Runtime.exceptionThrown") == []
        fetched = {event["request"]["url"] for event in browser.happened("Network.requestWillBeSent")}
        assert fetched and all(url.startswith((dashboard.url, "data:")) for url in fetched)  # a date field's icon

        for width, rows in ((650, 2), (900, 2), (1090, 2), (1150, 1), (1200, 1)):
            browser.open(dashboard.url + "/", width)
            tops = browser.value("[...document.querySelectorAll('.gpu')].map(card => card.offsetTop)")
            assert [tops.count(top) for top in set(tops)] == [4 // rows] * rows, width

        box.queue(["true"])
        until(lambda: browser.value("document.getElementById('waiting').innerText") == "3", "the page to refresh")
        dashboard.process.kill()
        until(lambda: browser.value("!document.getElementById('stale').hidden"), "the page to say that it is stale")
