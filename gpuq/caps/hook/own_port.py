"""Moves launchers that ignore MASTER_PORT from port 29500 to the job's own port."""

import os
from typing import Any

from .patching import before


def patch_deepspeed(constants: Any) -> None:
    constants.TORCH_DISTRIBUTED_DEFAULT_PORT = int(os.environ["GPUQ_JOB_PORT"])


def patch_torchrun(module: Any) -> None:
    """accelerate passes 29500 to torchrun explicitly. A run across machines keeps it, as they must all agree."""

    def move(options: Any) -> None:
        if str(options.master_port) == "29500" and str(options.nnodes) in ("1", "1:1"):
            options.master_port = int(os.environ["GPUQ_JOB_PORT"])

    before(module, "run", move)
