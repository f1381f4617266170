"""Times every command, API call and page, and prints a table for each mode. A lab takes root.

A command is set against a typer program that does the least of its kind (floors.py). A call or a page is set
against itself on the smallest queue. All take turns, so that a change in the machine's speed touches them alike.
"""

import argparse
import compileall
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from benchmarks.breadth.trials import Trials
from benchmarks.costs import new_box
from tests.box import ROOT

SIZES = {10: 10, 10_000: 100_000, 100_000: 100_000}  # jobs that wait, and jobs that have ended


def measure(mode, sizes, rounds):
    took_ms, floor_ms = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        boxes = [stack.enter_context(new_box(lab=mode == "lab", history={"keep_jobs": 200_000})) for _ in sizes]
        trials = {size: Trials(box, size, SIZES[size]) for size, box in zip(sizes, boxes, strict=True)}
        for _ in range(rounds):
            for kind in (Trials.commands, Trials.commands_on_running_jobs, Trials.calls, Trials.pages):
                for size, trial in trials.items():
                    for name, took, floor in kind(trial):
                        took_ms[name, size].append(took)
                        floor_ms[name, size].append(floor or took_ms[name, sizes[0]][-1])
        daemon_ms = {"start": [trial.start_ms for trial in trials.values()]}
        memory = [
            f"{trial.daemon_mib:,.0f} MiB, of {trial.total_mib:,.0f} with Redis and workers |"
            for trial in trials.values()
        ]
        for action in ("restart", "stop"):
            daemon_ms[action] = [trial.daemon_ms(action) for trial in trials.values()]
    print(f"| {mode.capitalize()} |", *(f"{size:,} waiting |" for size in sizes))
    print("|---" * (1 + len(sizes)) + "|")
    for name in dict.fromkeys(name for name, _ in took_ms):
        figures = [(median(took_ms[name, size]), median(floor_ms[name, size])) for size in sizes]
        print(f"| `{name}` |", *(f"{took:,.{int(took < 10)}f} ms, {took / floor:.2f}x |" for took, floor in figures))
    for action, times in daemon_ms.items():
        print(f"| The daemon's {action} |", *(f"{took:,.0f} ms |" for took in times))
    print("| The daemon's memory after its start |", *memory)
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.breadth", description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=["personal", "lab"], default=["personal", "lab"])
    parser.add_argument("--sizes", nargs="+", type=int, choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "gpuq", quiet=1)  # as in an installed copy
    for mode in options.modes:
        measure(mode, sorted(set(options.sizes)), max(1, options.rounds))


if __name__ == "__main__":
    main()
