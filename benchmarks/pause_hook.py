"""What the pause hook adds to a training step: `python -m benchmarks.pause_hook PYTHON`, for a Python with PyTorch.

A step is one batch from a loader and one optimizer step. It times PyTorch's own code around each safe point with an
empty body, as a job with the hook and as a bare process, and prints the difference of the fastest rounds.
"""

import os
import subprocess
import sys
import tempfile

from gpuq.caps.environment import job_environment

ROUNDS, STEPS = 15, 5000
PROGRAM = f"""
import contextlib, sys, time, torch
if sys.argv[1] == "a rank":
    torch.distributed.is_initialized = lambda: True
    torch.distributed.get_rank, torch.distributed.get_world_size = lambda: 0, lambda: 2
# The profiler's marks cost far more than the hook, and their noise would hide it.
torch.autograd.profiler.record_function = contextlib.nullcontext
class Idle(torch.optim.Optimizer):
    def step(self):
        pass
optimizer = Idle([torch.zeros(1)], {{}})
batches = iter(torch.utils.data.DataLoader([0]))
batches._next_data = int
rounds = []
for _ in range({ROUNDS}):
    began = time.thread_time()
    for _ in range({STEPS}):
        next(batches)
        optimizer.step()
    rounds.append(time.thread_time() - began)
print(min(rounds) / {STEPS} * 1e6)
"""


def step_us(python: str, kind: str, environment: dict[str, str]) -> float:
    return float(
        subprocess.run([python, "-c", PROGRAM, kind], env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def main(python: str) -> None:
    bare_us = step_us(python, "", dict(os.environ))
    for kind in ("one process", "a rank"):
        with tempfile.TemporaryDirectory() as folder:
            environment = job_environment(
                os.environ,
                gpus=[0],
                capacities_mib=[11172],
                reserved_mib=None,
                may_share=False,
                context_mib=500,
                peaks_folder=folder,
            )
            added_us = step_us(python, kind, environment | {"GPUQ_JOB_PAUSE": f"{folder}/order"}) - bare_us
            assert any(name.endswith(".pause") for name in os.listdir(folder)), "the hook did not run"
        print(f"{kind}: {added_us:.1f} µs a step")


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
