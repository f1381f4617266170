import os
from pathlib import Path

import hypothesis
import pytest

pytest.register_assert_rewrite("tests.box")

from tests import fork_server  # noqa: E402
from tests.box import Box, builds_folder  # noqa: E402


def pytest_configure():
    hypothesis.settings.load_profile("ci")  # the same examples every time, and no verdict that depends on speed
    builds_folder()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Each of its hosts is a daemon that must meet the others over a network.
        if "site" in item.fixturenames and not item.get_closest_marker("slow"):
            item.add_marker("extended")


@pytest.fixture(scope="session", autouse=True)
def _forks():
    if os.environ.get("FORK_SERVER") == "off":
        yield
        return
    with fork_server.serving(os.environ | {"LANG": "C.UTF-8"}) as Box.forks:
        yield


@pytest.fixture
def real_executables(monkeypatch):
    """For tests of what a program loads or inherits as it starts. Name it before any box."""
    monkeypatch.setattr(Box, "forks", None)


@pytest.fixture
def make_box():
    boxes = []

    def make(*arguments, **options):
        boxes.append(Box(*arguments, **options))
        return boxes[-1]

    yield make
    logs = [box.close() for box in boxes]
    assert not any("Traceback" in log for log in logs), "\n".join(logs)


@pytest.fixture
def box(make_box):
    """A personal daemon on four GTX 1080 Ti, started."""
    return make_box().start()


@pytest.fixture
def cuda_box(make_box):
    """Makes a started box whose commands and jobs have simcuda preloaded, and PyTorch's Python as `python`."""
    if not {"SIMCUDA", "FRAMEWORKS_PYTHON"} <= os.environ.keys():
        pytest.skip("scripts/test-simcuda runs these")

    def make(cards=(), **settings):
        box = make_box(cards, **settings)
        box.environment["LD_PRELOAD"] = os.environ["SIMCUDA"]
        box.environment["PATH"] = f"{Path(os.environ['FRAMEWORKS_PYTHON']).absolute().parent}:{box.environment['PATH']}"
        # Tests run side by side, and nothing that they compute needs more.
        box.environment["OMP_NUM_THREADS"] = "1"
        return box.start()

    return make


@pytest.fixture
def lab(make_box):
    """A lab daemon, for use with two accounts that every Debian has: `daemon` and `nobody`."""
    if os.geteuid():
        pytest.skip("running jobs as other users takes root")
    return make_box(lab=True).start()
