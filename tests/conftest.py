import os

import pytest

pytest.register_assert_rewrite("tests.box")

from tests.box import Box  # noqa: E402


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
def lab(make_box):
    """A lab daemon, for use with two accounts that every Debian has: `daemon` and `nobody`."""
    if os.geteuid():
        pytest.skip("running jobs as other users takes root")
    return make_box(lab=True).start()
