"""Moves the launchers that read no variable for it from port 29500 to the job's own."""

import os

from .patching import before

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def patch_deepspeed(constants: "Any") -> None:
    constants.TORCH_DISTRIBUTED_DEFAULT_PORT = int(os.environ["GPUQ_JOB_PORT"])


def patch_torchrun(module: "Any") -> None:
    """accelerate calls it with 29500 spelt out. A run across machines needs the port that they agreed on."""

    def move(options: "Any") -> None:
        if str(options.master_port) == "29500" and str(options.nnodes) in ("1", "1:1"):
            options.master_port = int(os.environ["GPUQ_JOB_PORT"])

    before(module, "run", move)
