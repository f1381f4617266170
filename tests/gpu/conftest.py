"""These tests run on simcuda, and on a real card only if scripts/test-gpu names one in REAL_GPU."""

import os

import pytest

from gpuq.models.settings import Host
from tests.box import simjob, until

LARGEST_DESKTOP_MIB = 1024


@pytest.fixture
def machine(request, make_box):
    """A started box. Its `gpu` is the card to test."""
    if "REAL_GPU" in os.environ:
        # So that this daemon and the lab's see each other's reservations.
        box, index = make_box("real", host={"shared_folder": Host().shared_folder}).start(), int(os.environ["REAL_GPU"])
        until(lambda: "still starting" not in " ".join(box.status().notices), "the driver to open", timeout_s=90)
    else:
        # Not the first card, and with a desktop on it, as a real one may be.
        box, index = request.getfixturevalue("cuda_box")([11264, 11264]), 1
        box.outsider(index, simjob(150, util=0, graphics=True))
        until(lambda: box.status().gpus[index].outside_mib, "the desktop to be counted")
    status = box.status()
    if index >= len(status.gpus):
        pytest.exit(f"There is no GPU {index} to test. {' '.join(status.notices)}", returncode=1)
    box.gpu = status.gpus[index]
    if box.gpu.unavailable or box.gpu.outside_mib > LARGEST_DESKTOP_MIB:
        cause = box.gpu.unavailable or "in use"
        pytest.exit(f"GPU {index} is {cause}, and these tests fill it: name an idle card.", returncode=1)
    return box
