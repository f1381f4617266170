"""The views of a lab with several hosts, from a status made up for the purpose."""

import re

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from rich.cells import cell_len

from gpuq.models.accounting import Totals
from gpuq.models.timeline import GpuSample
from gpuq.models.views import HostView
from gpuq.ui.terminal.status_screen import status_lines
from gpuq.ui.terminal.tables import Screen
from gpuq.ui.web.metrics import QueueCollector
from tests.views.test_screens import NOW, crowded, run_top, screen_lines, view_of

SILENCE = "unreachable for 5m"


def lab(hosts, gpus):
    """The second host is the one that was asked. One more has no GPU, and one more is cut off."""
    names, one = [f"lab-workstation-{number:02}" for number in range(hosts)], crowded(gpus)
    views = [HostView(name=name, here=name == names[1], counts={"running": gpus}) for name in names]
    cards = [gpu.but(host=name) for name in names for gpu in one.gpus]
    return one.but(
        hosts=(*views, HostView(name="files"), HostView(name="away", silence=SILENCE)),
        gpus=(*cards, one.gpus[0].but(host="away", unavailable=f"away is {SILENCE}")),
        jobs=tuple(job.but(host=names[0]) for job in one.jobs),
    )


def test_status_names_every_host_within_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = [str(line) for line in status_lines(lab(2, 2), False, Screen())]
    assert [line for line in lines if cell_len(line) > 80] == []
    words = " ".join(" ".join(lines).split())
    assert "lab-w…ion-01 0 " in words and "files - no GPU" in words and words.count(SILENCE) == 1
    assert "lab-w…ion-00:1 " in words and "on lab-w…ion-00: needs" in words


@pytest.mark.parametrize(("hosts", "gpus"), [(2, 1), (3, 4), (16, 4), (16, 8)])
@pytest.mark.parametrize(("width", "height"), [(80, 24), (160, 50)])
def test_top_shows_every_host_and_some_jobs(hosts, gpus, width, height):
    lines = run_top(lab(hosts, gpus), width, height, screen_lines)
    heading = next(place for place, line in enumerate(lines) if line.split()[:2] == ["ID", "User"])
    cards = "\n".join(lines[1:heading])
    assert len(lines) == height and height - heading > 8 and all(cell_len(line) <= width for line in lines[:heading])
    assert len(set(re.findall(r"ion-\d\d", cards))) == hosts and "files no GPU" in cards and "away" in cards


def test_this_hosts_curves_are_drawn_on_its_own_cards_alone():
    status = lab(2, 1)
    live_view = view_of(status, [GpuSample(NOW, (70,), (1000,))])
    assert [live_view.util_curve(gpu, 1) for gpu in status.gpus] == [[None], [70], [None]]


def test_metrics_count_each_card_and_job_on_one_host():
    families = text_string_to_metric_families(generate_latest(QueueCollector(lab(3, 2), Totals(at=NOW))).decode())
    samples = [(each.name, *each.labels.values(), each.value) for family in families for each in family.samples]
    assert [sample for sample in samples if sample[0] == "gpuq_gpu_jobs"] == [("gpuq_gpu_jobs", n, 1) for n in "01"]
    assert {("gpuq_jobs", "running", 2), ("gpuq_jobs", "queued", 0)} <= set(samples)
    assert {("gpuq_peer_reachable", "away", 0), ("gpuq_peer_reachable", "files", 1)} <= set(samples)
