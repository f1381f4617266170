"""Every view against the simulator's ledger, which knows nothing of gpuq."""

import csv
import io
import json
import os
import pwd
import re
import time
from itertools import pairwise

import psutil
import pytest

from gpuq.models.accounting import Report
from gpuq.models.views import Samples
from gpuq.protocol import ReadReport, ReadSamples
from gpuq.ui import wording
from gpuq.units import MIB, format_size
from tests.box import CAPACITY_MIB, GATED, GPUQ, later, simjob, until
from tests.views.viewers import Dashboard, Terminal

ME = pwd.getpwuid(os.getuid()).pw_name


def report(box):
    return box.ask(ReadReport(last_s=86400), Report)


@pytest.mark.extended
def test_live_views_show_what_the_ledger_says_is_on_each_card(box):
    box.outsider(3, simjob(5000, util=10, tag="outside"))
    until(lambda: box.status().gpus[3].outsiders, "the outsider to be seen")
    jobs = [box.queue(simjob(mib, util=40, tag=mib), 8192, name=f"takes-{mib}") for mib in (2000, 3000, 4000)]
    box.queue(simjob(100), 9000)
    dashboard = Dashboard(box)
    for job in jobs:
        box.on_gpu(job)
    with Terminal(box, GPUQ, "top") as top:
        status = json.loads(box.gpuq("status", "--json").stdout)
        table, page, metrics = box.gpuq("status").stdout, dashboard.words("/"), dashboard.metrics()
        top.shows("3 running, 1 waiting")
        assert len(box.ledger()) == 4
        for line in box.ledger():
            (gpu,), mib, size = line["gpus"], line["mib"], re.escape(format_size(line["mib"]))
            kind = "outside" if line["tag"] == "outside" else "used"
            assert status["gpus"][gpu][f"{kind}_mib"] == mib
            assert metrics[f"gpuq_gpu_memory_{kind}_bytes", str(gpu)] == mib * MIB
            assert metrics["gpuq_gpu_memory_free_bytes", str(gpu)] == status["gpus"][gpu]["room_mib"] * MIB
            assert re.search(rf"(?m)^ +{gpu}  \S{{22}} +{size} ", table)
            assert re.search(rf"GPU {gpu} GTX((?!GPU).)* Memory {size} ", page)
            top.shows(rf"(?m)^ {gpu} GTX.* {size} used")
    assert "Running 3 Waiting 1" in page
    assert (metrics["gpuq_jobs", "running"], metrics["gpuq_jobs", "queued"]) == (3, 1)


def test_report_metrics_and_dashboard_count_what_the_ledger_timed(make_box):
    box = make_box([11264] * 2, host={"sample_every": "0.1s"}).start()
    half = CAPACITY_MIB // 2 + 1
    on_first = box.request(["true"]).resources.but(mem_mib=half, gpu_ids=(0,))
    busy = box.queue(simjob(1000, 2, util=60), resources=on_first)
    idle = box.queue(later(["sh", "-c", "exit 3"]), resources=on_first)
    dashboard = Dashboard(box)
    box.when(idle, lambda view: view.util == 0, "to be sampled")
    outsider = box.outsider(1, simjob(CAPACITY_MIB // 2, util=10))
    until(lambda: report(box).total.outside_gpu_hours * 3600 > 1, "the outsider to be charged")
    outsider.kill()
    busy_start, busy_end, outside_start = (line["t"] for line in box.ledger())
    seconds = {"busy": busy_end - busy_start, "outside": time.time() - outside_start}
    until(lambda: not box.status().gpus[1].outsiders, "the outsider to go")
    ended = [box.finish(job) for job in (busy, idle)]
    # A sample stands for all the time since the one before, so each sum can be out by the longest of those times.
    moments = [row.at for job in (busy, idle) for row in box.ask(ReadSamples(id=job), Samples).rows]
    error_s = 0.3 + max(b - a for a, b in pairwise([ended[0].started_at, *moments, ended[1].ended_at]))
    held_s = sum(job.ended_at - job.started_at for job in ended)

    (line,) = report(box).people
    assert (line.user, line.started, line.succeeded, line.failed) == (ME, 2, 1, 1)
    assert line.reserved_gpu_hours == pytest.approx(sum(job.gpu_hours for job in ended), rel=0.05)
    assert seconds["busy"] + seconds["outside"] <= held_s <= line.reserved_gpu_hours * 3600 * 2
    assert line.used_gpu_hours * 3600 == pytest.approx(0.6 * seconds["busy"], abs=error_s)
    assert line.idle_gpu_hours * 3600 == pytest.approx((held_s - seconds["busy"]) / 2, abs=error_s)
    assert line.outside_gpu_hours * 3600 == pytest.approx(seconds["outside"] / 2, abs=error_s)
    assert line.mean_wait_s == pytest.approx(sum(job.started_at - job.submitted_at for job in ended) / 2, abs=0.05)

    assert json.loads(box.gpuq("report", "--json").stdout)["people"] == [line.model_dump()]
    (row,) = csv.DictReader(io.StringIO(box.gpuq("report", "--csv").stdout))
    assert float(row["used_gpu_hours"]) == pytest.approx(line.used_gpu_hours, abs=1e-6)
    cells = " ".join([ME, *wording.report_cells(line)])
    assert cells in " ".join(box.gpuq("report").stdout.split())
    assert cells in dashboard.words("/people")
    metrics = dashboard.metrics()
    for figure in ("reserved", "used", "idle", "outside"):
        hours = getattr(line, f"{figure}_gpu_hours")
        assert metrics[f"gpuq_user_{figure}_gpu_seconds_total", ME] == pytest.approx(hours * 3600)
    assert metrics["gpuq_user_wait_seconds_count", ME] == 2
    timeline = dashboard.words("/timeline?last=hour")
    assert re.search(
        rf"GPU 0 .*{ME}: job {busy}, simjob;.*job {idle}, sh;.*GPU 1 .*simjob, outside the queue", timeline
    )
    assert "Nothing was used" in box.gpuq("report", "--user", "no-such-user").stdout


def test_a_job_that_ends_while_the_daemon_is_dead_is_counted_once(box):
    job = box.queue(GATED)
    worker = box.worker_of(job)
    assert until(lambda: report(box).people)[0].started == 1
    box.kill("daemon")
    (box.work / "go").touch()
    until(lambda: all(each.info["ppid"] != worker.pid for each in psutil.process_iter(["ppid"])), "the job to end")
    hours = box.start().ended(job).gpu_hours
    report(box)  # which waits until all is stored
    box.kill("daemon")
    (line,) = report(box.start()).people
    assert (line.started, line.succeeded, line.reserved_gpu_hours) == (1, 1, pytest.approx(hours))
