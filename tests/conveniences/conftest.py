import pytest

from tests.box import Box


@pytest.fixture(scope="module")
def box():
    """One for a whole file, since no test here disturbs it."""
    shared = Box(jobs={"idle_after": "1s"}).start()
    yield shared
    assert "Traceback" not in shared.close()


@pytest.fixture
def project(box, request):
    folder = box.work / request.node.name
    folder.mkdir()
    return folder
