import csv
import io
import json
from datetime import datetime
from xml.etree import ElementTree

import numpy
import pytest
from PIL import Image

from gpuq.models.usage import Sample
from gpuq.models.views import JobLine, Samples
from gpuq.store.samples import SampleFiles
from gpuq.ui.curves import charts
from gpuq.ui.terminal.charts import draw_chart
from tests.box import simjob, until_go
from tests.views.past import MONTH_S, SPIKE_MIB, write_month_of_samples


def test_usage_tells_the_job_from_its_card_in_every_format(make_box):
    box = make_box([11264]).start()
    box.outsider(0, simjob(1000, util=20, spike_mib=0))
    job = box.queue(until_go(simjob(3000, util=40, spike_mib=0)), 4096, name="[red]<b>&$\\x$训")
    waiting = box.queue(["true"])
    assert box.gpuq("usage", waiting).stdout == f"Job {waiting} has no samples: it has not started.\n"
    assert ".png, .svg" in box.refusal("usage", job, "--plot", "curves.txt")
    box.when(job, lambda view: (view.mem_mib, view.util) == (3000, 40), "to be measured")
    box.finish(job)

    printed = box.gpuq("usage", job, "--csv")
    rows = list(csv.DictReader(io.StringIO(printed.stdout)))
    busiest = max(rows, key=lambda row: int(row["job.utilization.gpu"] or 0))
    assert (busiest["job.memory.used"], busiest["memory.used"], busiest["memory.total"]) == ("3000", "4000", "11264")
    assert int(busiest["job.utilization.gpu"]) < int(busiest["utilization.gpu"])
    assert datetime.fromisoformat(busiest["timestamp"]).timestamp() > box.show(job).started_at
    assert "whole card" in printed.stderr
    samples = json.loads(box.gpuq("usage", job, "--json").stdout)["samples"]
    assert [sample["timestamp"] for sample in samples] == [row["timestamp"] for row in rows]

    chart = box.gpuq("usage", job, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert (
        "peak 2.9G, 4G reserved" in chart
        and "#" in chart
        and "\\u" not in chart.replace("\\u8bad", "")
        and "[red]" in chart
    )
    assert all(len(line) <= 80 and line == line.rstrip() for line in chart.splitlines())
    assert "Warning" not in box.gpuq("usage", job, "--plot", "curves.svg").stderr
    assert "[red]<b>&$\\x$训" in "".join(ElementTree.parse(box.work / "curves.svg").getroot().itertext())


def test_a_month_of_samples_stays_small_and_keeps_its_peak(box):
    job = box.queue(["true"], gpus=0)
    box.ended(job)
    # Sparser than real samples, to be quick: the file is still thinned many times over.
    assert write_month_of_samples(box.home, job, every_s=20) < 1_000_000
    rows = SampleFiles(box.home.samples).read(job)
    assert sum(row.seconds for row in rows) == pytest.approx(MONTH_S)
    assert [row.at for row in rows if row.job_mib == SPIKE_MIB] == [pytest.approx(1.7e9 + 2 * 86400, abs=3600)]
    assert {row.job_util for row in rows} == {50}
    assert len(box.gpuq("usage", job, "--csv").stdout.splitlines()) == len(rows) + 1

    box.gpuq("usage", job, "--plot", "month.png")
    with Image.open(box.work / "month.png") as image:
        memory = numpy.asarray(image.convert("RGB"))[:, : image.width // 2]
    black = (memory < 60).all(axis=2)
    x_axis, y_axis = black.sum(axis=1).argmax(), black.sum(axis=0).argmax()
    axis_height = black[x_axis::-1, y_axis].argmin()
    blue_height = (memory == (47, 111, 222)).all(axis=2).any(axis=1).sum()
    assert 300 * blue_height / axis_height == pytest.approx(300 * SPIKE_MIB / 11264, abs=3)


def test_unknown_figures_are_not_drawn_as_the_jobs():
    job = JobLine(id=1, user="root", name="x", state="running", resources={}, submitted_at=0)
    samples = Samples(job=job, rows=[Sample(at, 1, 0, None, 5000, 10000, None, 80, 10) for at in range(5)])
    for chart in charts(samples, 20)[0]:
        drawn = "\n".join(line.plain for line in draw_chart(chart, 4))
        assert "unknown" in drawn and "░" in drawn and "█" not in drawn
