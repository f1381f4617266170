"""Runs a command while its processes are held up at random, as on a busy machine, to find tests that depend on timing.

Usage: python -m tests.stalls [--longest SECONDS] COMMAND...

A process is held with ptrace, since its parent would notice SIGSTOP, and tests use that signal themselves.
"""

import argparse
import ctypes
import os
import random
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
LOOK_S = 0.02
# Most races are about which of two processes gets going first.
CHANCE_AT_START = 0.15
MEAN_S_BETWEEN_STALLS = 10

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long] * 4


def is_marked(pid):
    """Daemons leave their parents, so the command's processes are known by a variable that they inherit."""
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get("TEST_STALLED_BY") == str(os.getpid())
    return False


def hold(pid):
    return ptrace(PTRACE_SEIZE, pid, 0, 0) == 0 and ptrace(PTRACE_INTERRUPT, pid, 0, 0) == 0


def release(pid):
    """False while it has yet to stop."""
    with suppress(ChildProcessError):
        stopped, status = os.waitpid(pid, os.WNOHANG)
        if not stopped:
            return False
        if os.WIFSTOPPED(status):
            # A signal that arrived before the interrupt is passed on.
            ptrace(PTRACE_DETACH, pid, 0, 0 if status >> 16 else os.WSTOPSIG(status))
    return True


def run(command, longest_s):
    child = subprocess.Popen(command, env=os.environ | {"TEST_STALLED_BY": str(os.getpid())})
    marked, held_until = {child.pid: False}, {}
    while child.poll() is None:
        time.sleep(LOOK_S)
        now = time.monotonic()
        held_until = {pid: end for pid, end in held_until.items() if now < end or not release(pid)}
        known, marked = marked, {pid: marked[pid] if pid in marked else is_marked(pid) for pid in psutil.pids()}
        for pid in marked.keys() - held_until.keys():
            chance = LOOK_S / MEAN_S_BETWEEN_STALLS if pid in known else CHANCE_AT_START
            if marked[pid] and random.random() < chance and hold(pid):
                held_until[pid] = now + random.uniform(0, longest_s)
    return child.returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=float, default=1.5, metavar="SECONDS")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    sys.exit(run(arguments.command, arguments.longest))
