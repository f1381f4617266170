"""Runs one trial of one contender in a network and a process tree of its own.

No two lanes can meet on a port, and the kernel ends all that a lane started when the lane ends.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.race.machine import Machine
from benchmarks.race.queues import QUEUES
from benchmarks.race.tools import ROOT, RaceError
from benchmarks.race.trials import TRIALS

NAMESPACES = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
# The shell stays as process 1, to collect orphans. Slurm resolves no address while 127.0.0.1 is the only one.
INIT = ["sh", "-c", 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && "$@"; exit $?', "-"]
# Each lane has its own clock. Lanes that started their jobs at the same instant would be timed fighting for the CPU.
STAGGER_S = 0.7


def run_together(prefixes: dict[str, Path], trial: str, cards: int, **arguments) -> dict[str, dict]:
    """Prepares each contender of `prefixes`, then runs them side by side."""
    with ExitStack() as stack:
        lanes = {}
        for contender, prefix in prefixes.items():
            order = {"contender": contender, "prefix": str(prefix), "trial": trial, "cards": cards} | arguments
            lanes[contender] = stack.enter_context(_lane(order))
            # One at a time, or starting a dozen queues would starve the heats that are being timed.
            _next_line(contender, lanes[contender])
        for lane in lanes.values():
            print("go", file=lane.stdin, flush=True)
            time.sleep(STAGGER_S)
        return {contender: json.loads(_next_line(contender, lane)) for contender, lane in lanes.items()}


@contextmanager
def _lane(order: dict):
    with tempfile.TemporaryDirectory(prefix="gpuq-race-", ignore_cleanup_errors=True) as folder:
        argv = [*NAMESPACES, *INIT, sys.executable, "-m", __name__, json.dumps(order | {"folder": folder})]
        with subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as lane:
            try:
                yield lane
                lane.wait()
            finally:
                lane.kill()


def _next_line(contender: str, lane: subprocess.Popen) -> str:
    if line := lane.stdout.readline():
        return line
    raise RaceError(f"{contender} could not be raced.")


def _at_the_line() -> None:
    print("ready", flush=True)
    if not sys.stdin.readline():
        raise RaceError("The race was called off.")


def _run_inside(contender: str, prefix: str, trial: str, cards: int, folder: str, **arguments) -> dict:
    os.chdir(folder)
    name, mode = contender.split(":")
    queue = QUEUES[name](Machine(cards, Path(prefix)), mode)
    queue.start()
    return TRIALS[trial](queue, _at_the_line, **arguments)


if __name__ == "__main__":
    try:
        print(json.dumps(_run_inside(**json.loads(sys.argv[1]))))
    except RaceError as error:
        log = Path("daemons.log")
        sys.exit(f"{log.read_text()[-2000:] if log.exists() else ''}{error}")
    except KeyboardInterrupt:
        sys.exit(130)
