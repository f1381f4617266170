"""Training jobs that need no PyTorch."""

import sys
from pathlib import Path

from gpuq.errors import Refused
from gpuq.protocol import Message, Pause
from tests.box import CONTEXT_MIB, until

STAND_IN = Path(__file__).parent / "stand_in"
WEIGHTS_MIB = 500
RESTING_MIB = CONTEXT_MIB + WEIGHTS_MIB


def training(name, kind="plain", activations_mib=8000):
    return [sys.executable, str(STAND_IN / "train.py"), name, str(WEIGHTS_MIB), str(activations_mib), kind]


def steps(box, name):
    path = box.work / name
    return path.stat().st_size if path.exists() else 0


def goes_on(box, name):
    before = steps(box, name)
    until(lambda: steps(box, name) > before + 2, f"{name} to make steps")


def finish(box, name, job):
    (box.work / f"{name}.done").touch()
    return box.ended(job)


def rests(box, job, mib=RESTING_MIB):
    return box.when(job, lambda view: view.paused and view.mem_mib == mib, "to pause")


def pause(box, job, mib=RESTING_MIB):
    def accepted():
        try:
            return box.ask(Pause(ids=(job,)), Message)
        except Refused:  # until its first steps have been seen
            return None

    box.on_gpu(job)
    until(accepted, "the pause to be accepted")
    return rests(box, job, mib)
