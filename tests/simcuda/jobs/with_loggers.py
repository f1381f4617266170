"""with_loggers.py PACKAGE SEED: two jobs each choose all their default folders before either has written to one."""

import importlib
import sys
import time
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

package, seed = sys.argv[1:]
loggers = {
    f"{part}-{kind}": getattr(importlib.import_module(f"{part}.loggers"), kind)
    for part in package.split("+")
    for kind in ("CSVLogger", "TensorBoardLogger")
}
made = [kind(root) for root, kind in loggers.items()]
made += [kind(f"chosen-{root}", version=7) for root, kind in loggers.items()]
folders = [logger.log_dir for logger in made]

Path(f"ready-{seed}").touch()
deadline = time.monotonic() + 90
while len(list(Path().glob("ready-*"))) < 2:
    assert time.monotonic() < deadline, "the other job never came"
    time.sleep(0.01)

for logger in made:
    logger.log_metrics({"seed": int(seed)}, 0)
    logger.finalize("success")
for writer in SummaryWriter(), SummaryWriter(comment="-mine", flush_secs=1), SummaryWriter("chosen-runs"):
    folders.append(writer.log_dir)
    writer.close()
for folder in folders:
    Path(folder, f"seed-{seed}").touch()
