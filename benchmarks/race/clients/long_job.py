"""A training run on the tests' stand-in for PyTorch. Usage: long_job.py TAG SECONDS

It needs 9,000 MiB in each step and 1,450 between steps, and resumes from a checkpoint at each quarter of its work.
"""

import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "tests/pausing/stand_in"))
import torch

STEP_S = 0.2
tag, steps = sys.argv[1], round(float(sys.argv[2]) / STEP_S)


def record(event):
    with open("ledger.jsonl", "a") as ledger:
        ledger.write(json.dumps({"t": time.time(), "event": event, "tag": tag}) + "\n")


record("start")
checkpoint = Path(f"{tag}.checkpoint")
torch.allocate(1000)
for step in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, steps):
    if step % (steps // 4) == 0:
        checkpoint.write_text(str(step))
    torch.allocate(7550)
    time.sleep(STEP_S)
    torch.allocate(-7550)
    torch.step()
record("end")
