#!/usr/bin/env python3
"""Queues a job for each learning rate, waits for them all, and names the best."""

import re
import sys
from pathlib import Path

import gpuq

RATES = [0.001, 0.01, 0.1]

command = [sys.executable, Path(__file__).with_name("fit_line.py"), "--lr", "{lr}"]
sweep = gpuq.sweep(command, {"lr": RATES}, mem="1G", name="fit-{lr}")
sweep.wait()

losses = {}
for rate, job in zip(RATES, sweep.jobs(), strict=True):
    if found := re.search(r"^loss (\S+)", job.logs(), re.MULTILINE):
        losses[rate] = float(found[1])
    print(f"job {job.id}: lr {rate}, {job.info().state}, loss {losses.get(rate)}")
if not losses:
    sys.exit(f"No job gave a loss: see `gpuq logs {sweep.jobs()[0].id}`.")
print(f"best: lr {min(losses, key=losses.__getitem__)}")
