"""train.py NAME WEIGHTS_MIB ACTIVATIONS_MIB [KIND]: makes steps until the file NAME.done exists.

The size of the file NAME is the number of its steps. It skips its safe points while NAME.stuck exists. A "checkpoint"
job handles SIGTERM as Lightning does, a "greedy" one makes another step first, and an "inference" one has no optimizer.
A "trial" begins with a large workspace, as under cudnn.benchmark, which stays in its cache.
"""

import os
import signal
import sys
import time

import torch

name, weights, activations, kind = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[-1]
signals = []
if kind in ("checkpoint", "greedy"):
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
torch.allocate(weights)
if kind == "trial":
    torch.allocate(3 * activations)
    torch.allocate(-3 * activations)
with open(name, "ab", 0) as steps:
    while not os.path.exists(f"{name}.done") and not signals:
        torch.allocate(activations)
        time.sleep(0.02)
        torch.allocate(-activations)
        steps.write(b".")
        if not os.path.exists(f"{name}.stuck"):
            next(torch.batches) if kind == "inference" else torch.step()
if kind == "greedy":
    torch.allocate(activations)
print("wrote a checkpoint" if signals else "done")
