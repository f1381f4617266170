"""What the views say when something is unknown, unusual or down, against the simulator's ledger."""

import csv
import io
import json
import os
import re
import signal
import time
from itertools import pairwise

import pytest

from benchmarks.history import fill_queue
from gpuq.execution.receipt import advice_for
from gpuq.models.accounting import Report
from gpuq.models.timeline import AllocationIntervals
from gpuq.models.usage import GpuUsage, Sample, Usage
from gpuq.protocol import Cancel, Hold, Message, ReadIntervals, ReadReport
from gpuq.store.samples import thin
from gpuq.units import MIB
from tests.box import CAPACITY_MIB, GATE, GPUQ, simjob, until
from tests.pausing.jobs import goes_on, training
from tests.pausing.test_by_hand import pause
from tests.views.past import ended_job
from tests.views.viewers import Dashboard, Terminal

MEMORY = ("taken", "used", "outside", "free")


def timeline(box):
    return box.ask(ReadIntervals(last_s=60), AllocationIntervals).intervals


def memory_metrics(dashboard, gpu):
    metrics = dashboard.metrics()
    found = {kind: metrics.get((f"gpuq_gpu_memory_{kind}_bytes", str(gpu))) for kind in MEMORY}
    return {kind: size / MIB for kind, size in found.items() if size is not None}


@pytest.mark.parametrize("fault", ["no-process-memory", "foreign-pids", "hang", "lost-0"])
def test_what_the_driver_does_not_give_is_never_zero(make_box, fault):
    box = make_box([11264], host={"driver_timeout": "1s"}).start()
    if card_is_read := fault in ("no-process-memory", "foreign-pids"):
        box.fault(fault)
    box.queue(simjob(3000, spike_mib=0), 4096)
    until(box.ledger, "the job to start")
    box.fault(fault)
    dashboard = Dashboard(box)
    known = {"taken": box.ledger()[0]["mib"], "free": CAPACITY_MIB - 4096} if card_is_read else {}
    until(lambda: memory_metrics(dashboard, 0) == known, "the metrics to hold only what is known")
    until(lambda: "Memory 2.9G" in dashboard.words("/") or not card_is_read, "the page to follow")
    (gpu,) = json.loads(box.gpuq("status", "--json").stdout)["gpus"]
    assert [gpu[f"{kind}_mib"] for kind in ("taken", "used", "outside", "room")] == list(map(known.get, MEMORY))
    table = box.gpuq("status").stdout
    assert re.search(r"2\.9G +6\.9G" if card_is_read else r"\? +\? +\?", table)
    until(lambda: not re.search(r"\b0M", dashboard.words("/")), "the page to have no zero")
    with Terminal(box, GPUQ, "top") as top:
        top.shows("6.9G free" if card_is_read else r"\? free")
        assert not re.search(r"\b0M", top.text + table)


def test_with_no_daemon_a_reserved_card_is_not_free_and_no_path_shows(make_box):
    box = make_box([11264], lab=False).start()
    job = box.queue(simjob(1000), 10000)
    box.on_gpu(job)
    dashboard = Dashboard(box)
    box.home.config.write_text("[[[")
    until(lambda: "settings have a mistake" in dashboard.words("/"), "the notice")
    assert str(box.folder) not in dashboard.get("/")[1] and str(box.home.config) in box.gpuq("status").stdout.replace(
        "\n", ""
    )
    box.configure()
    box.kill("daemon")
    box.home.lab_marker.touch()  # a lab's advice on starting the daemon names its folder
    until(lambda: "? free of" in dashboard.words("/"), "free memory to be unknown")
    assert "outside" not in dashboard.words("/")
    until(lambda: memory_metrics(dashboard, 0).keys() == {"taken"}, "the metrics to follow")
    for path in ("/", "/jobs", f"/jobs/{job}", "/timeline", "/people", "/metrics"):
        assert str(box.folder) not in dashboard.get(path)[1], path


def test_a_kept_card_says_so_everywhere(make_box):
    box = make_box([11264] * 2).start()
    resources = box.request(["true"]).resources
    running = box.queue(simjob(1000), resources=resources.but(time_s=600))
    blocked = box.queue(["true"], gpus=2)
    dashboard, free = Dashboard(box), 1 - box.on_gpu(running).gpus[0]
    assert [gpu.kept_for for gpu in box.status().gpus] == [blocked] * 2
    assert re.search(rf"(?m)^ +{free} .* kept .* kept for job {blocked}$", box.gpuq("status").stdout)
    page = dashboard.words("/")
    assert f"10.9G kept for job {blocked}" in page and "10.9G free" not in page and "one GPU 0M" in page
    assert f'<a href="/jobs/{blocked}">job {blocked}</a>' in dashboard.get("/")[1]
    assert memory_metrics(dashboard, free)["free"] == 0 and dashboard.metrics()["gpuq_gpu_kept", str(free)] == 1
    with Terminal(box, GPUQ, "top") as top:
        top.shows(f"kept for job {blocked} +10.9G kept")


def test_counters_do_not_fall_when_the_daemon_is_killed(make_box):
    box = make_box([11264] * 2, host={"sample_every": "0.1s"}).start()
    outsider, idle = box.outsider(1, simjob(6000)), box.queue(["sleep", "600"])
    dashboard = Dashboard(box)

    def counters():
        return {key: value for key, value in dashboard.metrics().items() if key[0].startswith("gpuq_user")}

    def totals(found):
        return [sum(value for key, value in found.items() if kind in key[0]) for kind in ("_idle_", "_outside_")]

    before = until(lambda: min(totals(found := counters())) > 1 and found, "idle and outside time")
    box.kill("daemon")
    outsider.kill()
    box.worker_of(idle).children()[0].kill()
    until(lambda: not counters(), "the dashboard to miss the daemon")
    box.start()
    after = until(counters, "the counters to return")
    assert {key: value for key, value in before.items() if after[key] < value} == {}


def test_each_stray_and_outsider_is_on_the_timeline_and_in_the_report(make_box):
    box = make_box([11264] * 3, host={"sample_every": "0.1s"}).start()
    on_first = box.request(["true"]).resources.but(mem_mib=2000, gpu_ids=(0,))
    job = box.queue(["env", "CUDA_VISIBLE_DEVICES=1", *simjob(5000, ignore_cap=True)], resources=on_first)
    beside = box.outsider(0, simjob(3000))
    for name in ("first", "second"):
        program = box.work / name
        program.symlink_to(box.simgpu / "bin/simjob")
        outsider = box.outsider(2, [program, *simjob(3000)[1:]])
        until(lambda name=name: name in [each.name for each in timeline(box)], f"{name} to be seen")
        outsider.kill()
    until(lambda: "stray" in [each.kind for each in timeline(box)], "the stray to be seen")
    seen = sorted((each.gpu, each.first_job or 0, each.name, each.kind) for each in timeline(box))
    assert [row[:2] + row[3:] for row in seen] == [(0, 0, ""), (0, job, ""), (1, job, "stray"), (2, 0, ""), (2, 0, "")]
    assert [name for gpu, _, name, _ in seen if gpu == 2] == ["first", "second"]
    assert box.status().gpus[1].holdings[0].stray

    def outside_hours():
        return {line.user: line.outside_gpu_hours for line in box.ask(ReadReport(last_s=600), Report).people}

    beside.kill()
    until(lambda: not any(gpu.outsiders for gpu in box.status().gpus), "the outsiders to go")
    before = sum(outside_hours().values())
    until(lambda: sum(outside_hours().values()) > before, "the stray alone to be charged")
    box.ask(Cancel(ids=(job,)), Message)
    box.ended(job)
    box.fault("foreign-pids")
    box.outsider(2, simjob(3000))
    until(lambda: outside_hours().get("(unknown)"), "an outsider with no owner to be charged")
    assert "(unknown): unknown, outside the queue" in Dashboard(box).words("/timeline?last=hour")


def test_figures_are_by_attempt(make_box):
    box = make_box([11264], host={"sample_every": "0.1s"}).start()
    first, second = (" ".join(simjob(mib, spike_mib=0)) for mib in (5000, 2048))
    script = f"if [ $GPUQ_ATTEMPT = 1 ]; then exec {first}; fi; {second} & {GATE}"
    job = box.queue(["sh", "-c", script], 8192, retries=1)
    box.when(job, lambda view: view.mem_mib == 5000, "to be measured")
    os.kill(box.ledger()[0]["pid"], signal.SIGKILL)
    box.when(job, lambda view: (view.attempt, view.mem_mib) == (2, 2048), "to be measured again")
    os.kill(box.ledger()[-1]["pid"], signal.SIGKILL)
    box.finish(job)
    shown, drawn = box.gpuq("show", job).stdout, box.gpuq("usage", job).stdout
    assert "attempt 1, peak 4.9G of 8G" in shown and "2G of 8G, in attempt 2" in shown
    assert "Attempt 1, GPU 0 memory  peak 4.9G" in drawn and "Attempt 2, GPU 0 memory  peak 2G" in drawn
    rows = csv.DictReader(io.StringIO(box.gpuq("usage", job, "--csv").stdout))
    assert {(row["attempt"], row["job.memory.used"]) for row in rows} >= {("1", "5000"), ("2", "2048")}
    assert [(each.first_job, each.attempt) for each in sorted(timeline(box))] == [(job, 1), (job, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["daemon", "hang"])
def test_an_unwatched_peak_is_a_gap_and_gives_no_advice_or_estimate(make_box, outage):
    box = make_box([11264], host={"driver_timeout": "2s"}).start()
    # With no folder to report to, simjob is a program whose memory only the driver knows.
    small, large = (" ".join(simjob(mib, 1, spike_mib=0, ignore_cap=True)) for mib in (2048, 8000))
    script = f"until [ -e rise ]; do {small}; done; {large}; touch fallen; until [ -e end ]; do {small}; done"
    job = box.queue(["sh", "-c", script], 10000)
    box.on_gpu(job)
    until(lambda: time.time() > box.show(job).started_at + 12, "enough to be watched for advice")
    box.kill("daemon") if outage == "daemon" else box.fault("hang")
    since = time.time()
    (box.work / "rise").touch()
    until(lambda: (box.work / "fallen").exists() and time.time() > since + 6, "the peak to pass")
    box.start() if outage == "daemon" else box.fault("hang", on=False)
    box.on_gpu(job)
    (box.work / "end").touch()
    view = box.ended(job)
    assert max(line["mib"] for line in box.ledger()) == 8000 > view.peak_mem_mib
    assert view.peak_partial and not view.advice and "peak at least 2G" in box.log(job)
    assert "2G+ of 9.8G" in box.gpuq("status").stdout
    drawn = box.gpuq("usage", job).stdout
    assert "????" in drawn and "peak at least 2G" in drawn
    assert 'class="gap" x=' in Dashboard(box).get(f"/jobs/{job}")[1]
    auto = box.queue(["sh", "-c", script], resources=view.resources.but(mem_mib=None, auto_mem=True))
    assert box.ended(auto).reserved_mib is None


def test_a_cancelled_sweep_has_run_nothing_and_a_pruned_job_has_no_link(make_box):
    box = make_box([11264], history={"keep_jobs": 1, "keep_environments": "1s"}).start()
    pruned, kept = (box.ended(box.queue(["true"])).id for _ in range(2))
    dashboard = Dashboard(box)
    until(lambda: "no longer in the history" in dashboard.words("/timeline?last=hour"), "the job to be pruned")
    links = re.findall(r'href="/jobs/(\d+)"', dashboard.get("/timeline?last=hour")[1])
    assert str(pruned) not in links and str(kept) in links
    box.configure(history={"keep_jobs": 1000})
    sweep = box.submit("--hold", "--array", "1-100", "true")
    box.ask(Cancel(ids=(sweep,)), Message)
    assert "1 GPU 0% 0/100 succeeded, 100 cancelled" in dashboard.words("/")


def test_everyones_first_waiting_job_is_on_the_front_page(lab):
    lab.gpuq("drain")
    queued = fill_queue(lab, ["true"], 25)
    lab.ask(Hold(ids=(queued[0],)), Message)
    held = lab.submit("--hold", "true", user="nobody")
    behind = lab.submit("--after", queued[-1], "true", user="daemon")
    page = Dashboard(lab).get("/")[1]
    assert f'href="/jobs/{held}"' in page and f'href="/jobs/{behind}"' in page
    assert f'after <a href="/jobs/{queued[-1]}">job {queued[-1]}</a>' in page
    assert '<a href="/jobs?state=waiting">and 5 more</a>' in page


def test_bad_filters_and_times_get_a_sentence(box):
    job = box.queue(["true"], name="Résumé [1]", held=True)
    dashboard = Dashboard(box)
    for query in ("name=%20r%C3%89sum%C3%A9+[1]", "state=HELD%0D%0A", "name=R*]", "since=2020-01-01&page=x"):
        assert "1 to 1 of 1" in dashboard.words(f"/jobs?{query}"), query
    assert f"With that id: {job} Résumé" in dashboard.words(f"/jobs?name={job}")
    assert "No job on this page" in dashboard.words("/jobs?page=2")
    for query in ("state=x", "sweep=-1", "since=soon", "until=9999-12-31", "page=999999999", f"name={'x' * 300}"):
        status, page = dashboard.get(f"/jobs?{query}")
        assert status == 400 and 'class="notice">' in page, query
    for query in ("last=0", "last=1e9", "until=0", f"until={10**30}", "day=0001-01-01", "day=9999-12-31", "day=x"):
        assert dashboard.get(f"/timeline?{query}")[0] == 404, query
    assert "2020-02-29 00:00 to 2020-03-01 00:00" in dashboard.words("/timeline?day=2020-02-29")


def test_a_size_is_advised_only_if_every_attempt_was_watched_and_would_have_fitted():
    job = ended_job(1, "root", 0, 100)

    def attempt(mib, **fields):
        usage = Usage(gpus={0: GpuUsage(peak_mib=mib)}, watched_s=100, **fields)
        return job.attempt.but(usage=usage, reserved_mib=8192)

    def advice(*attempts):
        return advice_for(job.but(attempts=attempts), attempts[-1], 100)

    assert "--mem 3G" in advice(attempt(2048)) and "--mem 3G" in advice(attempt(1024), attempt(2048))
    assert advice(attempt(5000), attempt(2048)) is None
    assert advice(attempt(2048, missed_reading=True)) is None
    assert advice(attempt(2048, next_reading_by_s=50)) is None  # the daemon was down when it ended


def test_thinning_keeps_a_gap_where_it_was():
    rows = [Sample(at, 1, 0, 100, 100, 1000, 5, 5, 5) for at in (*range(1, 1011), *range(1100, 2000))]
    thinned = thin(rows, 20)
    assert [(a.at, b.at - b.seconds) for a, b in pairwise(thinned) if b.at - b.seconds > a.at] == [(1010, 1099)]


def test_a_booked_card_is_not_free_and_is_on_the_timeline(box):
    box.gpuq("book", "--gpu-ids", 2, "--time", "2h")
    dashboard, user = Dashboard(box), box.status().bookings[0].user
    for view in (box.gpuq("status").stdout, dashboard.words("/")):
        assert f"booked by {user}" in view and f"Booking 1: {user} has GPU 2" in view
    assert [memory_metrics(dashboard, gpu)["free"] for gpu in (1, 2)] == [CAPACITY_MIB, 0]
    assert re.search(rf"GPU 2 .*{user}: booking 1; 2h .*GPU 3", dashboard.words("/timeline"))


def test_a_paused_job_says_so_and_is_not_charged(make_box):
    box = make_box([11264]).start()
    job = box.submit(*training("a"))
    goes_on(box, "a")
    pause(box, job)
    dashboard = Dashboard(box)
    assert "paused by its owner" in box.gpuq("status").stdout and "1 of them paused" in dashboard.words("/")
    assert dashboard.metrics()["gpuq_jobs_paused",] == 1

    def paused_s():
        return sum(each.end - each.start for each in timeline(box) if each.kind == "paused")

    until(lambda: paused_s() > 4, "the pause to be on the timeline")
    total = box.ask(ReadReport(last_s=600), Report).total
    assert total.reserved_gpu_hours * 3600 < (time.time() - box.show(job).started_at - 2)
    assert total.idle_gpu_hours <= total.reserved_gpu_hours


def test_status_tells_its_user_what_of_theirs_is_in_the_way(make_box):
    box = make_box([11264]).start()
    outsider = box.outsider(0, simjob(5000))
    job = box.queue(simjob(1000), 4096)
    box.on_gpu(job)
    blocked = box.queue(["true"], 4096)
    notices = " ".join(box.status().notices)
    assert f"`gpuq adopt {outsider.pid} --mem 6G` makes it a job" in notices
    assert f"Your job {job} has no time limit" in notices and f"job {blocked} waiting" in notices
