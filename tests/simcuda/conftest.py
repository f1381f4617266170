import os
from pathlib import Path

import pytest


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
