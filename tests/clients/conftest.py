import os
from pathlib import Path

import pytest

from tests.box import GPUQ
from tests.slurm.commands import with_slurm

# Stands in for a researcher's code. It fails outside a job with a GPU.
TRAIN = """import os, sys
def train(lr):
    assert os.environ["CUDA_VISIBLE_DEVICES"] and os.environ["GPUQ_JOB_ID"]
    return 2 * lr
if __name__ == "__main__":
    print(train(int(sys.argv[1])))
"""


@pytest.fixture
def box_with(make_box):
    """Makes a started box whose `python` is that of an environment without gpuq, which the variable names."""

    def make(variable):
        if variable not in os.environ:
            pytest.skip("scripts/test-clients runs these")
        box = make_box()
        (box.simgpu / "bin/gpuq").symlink_to(GPUQ)
        (box.work / "train.py").write_text(TRAIN)
        box.environment["PATH"] = f"{Path(os.environ[variable]).absolute().parent}:{box.environment['PATH']}"
        box.environment["HOME"] = str(box.work)
        return with_slurm(box).start()

    return make


@pytest.fixture
def box(box_with):
    return box_with("CLIENTS_PYTHON")
