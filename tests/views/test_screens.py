"""`status` and `top` as lines of text, at sizes and loads that would take long to arrange."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from rich.cells import cell_len

from gpuq.client.feed import LiveView
from gpuq.models.timeline import GpuSample
from gpuq.models.views import GpuView, Holding, JobLine, OutsiderView, Status
from gpuq.protocol import Look
from gpuq.ui.terminal.status_screen import status_lines
from gpuq.ui.terminal.tables import Screen
from gpuq.ui.top.app import Top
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
            taken_mib=22500,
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


def view_of(status, gpu_samples=()):
    return LiveView(
        status=status, connected=True, gpu_samples=gpu_samples, cpu_percent=5, ram_used_mib=1, ram_total_mib=2
    )


def run_top(status, width, height, use):
    """Runs top on a made-up status, and returns what `use(app, pilot, poller)` does."""

    async def run():
        poller = SimpleNamespace(look=Look(), latest=Update(live_view=view_of(status)), ask=lambda: None)
        app = Top(poller)
        async with app.run_test(size=(width, height)) as pilot:
            await pilot.pause()
            return await use(app, pilot, poller)

    return asyncio.run(run())


async def screen_lines(app, *_):
    return [strip.text for strip in app.screen._compositor.render_strips()]


def test_status_fits_80_columns_with_nothing_cut_but_names(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = [str(line) for line in status_lines(crowded(4), False, Screen())]
    assert [line for line in lines if cell_len(line) > 80 or line != line.rstrip() or not line.isprintable()] == []
    words = " ".join(" ".join(lines).split())
    assert words.count("needs 29.3G on 4 GPUs; none has it") == 10
    assert words.count("GPU idle for 1h06m") == 4
    assert "[bold]" in words and "and 9,990 more waiting" in words


@pytest.mark.parametrize("gpus", [1, 2, 3, 4, 5, 8, 10, 16])
@pytest.mark.parametrize(("width", "height"), [(80, 24), (120, 40), (240, 70)])
def test_top_shows_every_gpu_and_some_jobs(gpus, width, height):
    lines = run_top(crowded(gpus), width, height, screen_lines)
    heading = next(place for place, line in enumerate(lines) if line.split()[:2] == ["ID", "User"])
    cards = "\n".join(lines[:heading])
    assert len(lines) == height and height - heading > 8
    assert all(cell_len(line) <= width for line in lines[:heading]) and all(line.isprintable() for line in lines)
    assert cards.count("16.2G") == cards.count("83°C") == cards.count("100%") == gpus


@pytest.mark.parametrize(("width", "height"), [(1, 1), (10, 5), (30, 10)])
def test_top_survives_a_tiny_window(width, height):
    async def use(app, *_):
        assert "q quit" in app.footer.lines[-1].plain
        assert (await screen_lines(app))[-1].startswith(app.footer.lines[-1].plain[:width])

    run_top(crowded(16), width, height, use)


def test_the_selection_stays_on_its_job_and_in_sight():
    async def use(app, pilot, poller):
        await pilot.press("end", "pageup", "k")
        chosen = app.jobs.selected.id
        assert chosen > 200_080 and poller.look.waiting > 100
        for gpus in (1, 16):
            poller.on_update(Update(live_view=view_of(crowded(gpus, waiting=100))))
            await pilot.pause()
            await pilot.pause()
            assert app.jobs.selected.id == chosen
            assert any(re.match(f"{chosen} ", line) for line in await screen_lines(app))

    run_top(crowded(4, waiting=100), 80, 24, use)


def test_a_time_when_nobody_watched_is_a_gap_in_the_curve():
    gpu_samples = [GpuSample(NOW - 60, (70,), (1,)), GpuSample(NOW - 1, (30,), (1,))]
    curve = view_of(crowded(1), gpu_samples).util_curve(crowded(1).gpus[0], 32)
    assert (curve[0], curve[15], curve[-1]) == (70, None, 30)
