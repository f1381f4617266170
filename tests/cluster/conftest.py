import pytest

from tests.cluster.site import Site, can_make_networks


@pytest.fixture
def site():
    if not can_make_networks():
        pytest.skip("network namespaces take root and iproute2")
    made = Site()
    yield made
    logs = made.close()
    assert "Traceback" not in logs, logs
