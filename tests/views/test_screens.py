"""`status` and `top` as lines of text, at sizes and loads that would take long to arrange."""

import re

import pytest
from rich.cells import cell_len

from gpuq.client.feed import LiveView
from gpuq.models.timeline import GpuSample
from gpuq.models.views import GpuView, Holding, JobLine, OutsiderView, Status
from gpuq.ui.terminal.status_screen import status_lines
from gpuq.ui.terminal.tables import Screen
from gpuq.ui.top.board import Board
from gpuq.ui.top.poller import Update

NOW = 1.7e9
LONG_NAME = "[bold]训练\x1b[2J" + "x" * 80
USER = "systemd-timesync"


def crowded(gpus, waiting=10):
    outsiders = [OutsiderView(user=USER, what="ipykernel_launcher", pid=4_000_000 + n, mib=500) for n in range(5)]
    cards = [
        GpuView(
            index=index,
            uuid="",
            name="NVIDIA RTX 6000 Ada Generation",
            capacity_mib=49140,
            used_mib=20000,
            reserved_mib=30000,
            outside_mib=2500,
            room_mib=16640,
            util=100,
            temperature_c=83,
            power_w=300,
            jobs=[100_000 + index],
            outsiders=outsiders,
            holdings=[Holding(job=100_000 + index, user=USER, used_mib=20000, reserved_mib=30000)],
            unavailable="drained: a new fan is on its way" if index == 1 else None,
        )
        for index in range(gpus)
    ]
    common = {"user": USER, "name": LONG_NAME, "resources": {"gpus": 4, "mem_mib": 30000}, "submitted_at": NOW - 9e5}
    running = {"state": "running", "started_at": NOW - 9e5, "mem_mib": 20000, "reserved_mib": 30000, "idle_s": 4000}
    jobs = [JobLine(id=100_000 + index, gpus=[index], util=0, **running, **common) for index in range(gpus)]
    why = "needs 29.3G on 4 GPUs; none has it"
    jobs += [JobLine(id=200_000 + n, state="queued", message=why, **common) for n in range(waiting)]
    return Status(now=NOW, gpus=cards, jobs=jobs, counts={"running": gpus, "queued": 10_000})


def board_of(status, gpu_samples=()):
    board = Board(user=None)
    live_view = LiveView(
        status=status, connected=True, gpu_samples=gpu_samples, cpu_percent=5, ram_used_mib=1, ram_total_mib=2
    )
    board.take(Update(live_view=live_view))
    return board


def test_status_fits_80_columns_with_nothing_cut_but_names(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = [str(line) for line in status_lines(crowded(4), False, Screen())]
    assert [line for line in lines if cell_len(line) > 80 or line != line.rstrip() or not line.isprintable()] == []
    words = " ".join(" ".join(lines).split())
    assert words.count("needs 29.3G on 4 GPUs; none has it") == 10
    assert words.count("GPU idle for 1h06m") == 4
    assert "[bold]训练" in words and "and 9,990 more waiting" in words


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 5, 8, 10, 16])
@pytest.mark.parametrize(("width", "height"), [(80, 24), (120, 40), (240, 70)])
def test_top_shows_every_gpu_and_some_jobs(gpus, width, height):
    lines = [line.plain for line in board_of(crowded(gpus)).lines(width, height)]
    heading = next(place for place, line in enumerate(lines) if line.split()[:2] == ["ID", "User"])
    cards = "\n".join(lines[:heading])
    assert len(lines) == height and height - heading > 8
    assert all(cell_len(line) <= width for line in lines[:heading]) and all(line.isprintable() for line in lines)
    assert cards.count("16.2G") == cards.count("83°C") == cards.count("100%") == gpus


@pytest.mark.parametrize(("width", "height"), [(1, 1), (10, 5), (30, 10)])
def test_top_survives_a_tiny_window(width, height):
    assert "q quit" in board_of(crowded(16)).lines(width, height)[-1].plain


def test_the_selection_stays_on_its_job_and_in_sight():
    board = board_of(crowded(4, waiting=100))
    board.select(90)
    chosen = board.selected
    board.take(board_of(crowded(1, waiting=100)).update)
    assert board.subject.id == chosen
    assert any(re.match(f"{chosen} ", line.plain) for line in board.lines(80, 24))


def test_a_time_when_nobody_watched_is_a_gap_in_the_curve():
    gpu_samples = [GpuSample(NOW - 60, (70,), (1,)), GpuSample(NOW - 1, (30,), (1,))]
    curve = board_of(crowded(1), gpu_samples).update.live_view.util_curve(crowded(1).gpus[0], 32)
    assert (curve[0], curve[15], curve[-1]) == (70, None, 30)
