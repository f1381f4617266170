"""Replay a stream of jobs under gpuq's policy and under models of others.

A trace is a CSV file with the columns user, submit_s, duration_s, gpus, util_percent, mem_mib and model.
Jobs of up to an hour give --time 1h. The short wait is the mean wait of jobs under ten minutes, and the last column is
the mean completion of jobs over a day.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.replay.baselines import Baseline
from benchmarks.replay.driver import Gpuq
from benchmarks.replay.machine import Scheduler, replay
from benchmarks.replay.streams import HOUR, Job, burst, lab, read_trace

SQUATTER_MIB = 7000

# Each is told how much of GPU 0 an outsider holds.
POLICIES: dict[str, Callable[[int], Scheduler]] = {
    "whole GPUs, first come": lambda mib: Baseline("arrival", "whole", mib),
    "whole GPUs, fair share": lambda mib: Baseline("fair share", "whole", mib),
    "packed, fair share, first fit": lambda mib: Baseline("fair share", "first fit", mib),
    "packed, fair share, most room": lambda mib: Baseline("fair share", "most room", mib),
    "packed, short jobs first": lambda mib: Baseline("short first", "most room", mib),
    "packed, true shortest first": lambda mib: Baseline("shortest", "most room", mib),
    "gpuq, memory declared": lambda mib: Gpuq(outside_mib=mib),
    "gpuq, --mem auto": lambda mib: Gpuq(auto_mem=True, outside_mib=mib),
    "gpuq, half can pause": lambda mib: Gpuq(outside_mib=mib, pausable=2),
    "gpuq, no --time": lambda mib: Gpuq(outside_mib=mib, limits=False),
}


def report(streams: Sequence[Sequence[Job]], unit: str, outside_mib: int = 0) -> None:
    """Prints each policy's figures, averaged over the streams."""
    scale = HOUR if unit == "h" else 1
    headings = [f"completion ({unit})", "slowdown", f"worst wait ({unit})", f"last end ({unit})", "restarts"]
    headings += [f"short wait ({'min' if unit == 'h' else unit})", f"over a day ({unit})"]
    print(" " * 30 + "".join(f"{heading:>17}" for heading in headings))
    for name, make in POLICIES.items():
        results = [replay(jobs, make(outside_mib), outside_mib) for jobs in streams]
        figures = [
            fmean(result.mean_completion_s for result in results) / scale,
            fmean(result.mean_slowdown for result in results),
            fmean(result.worst_wait_s for result in results) / scale,
            fmean(result.last_end_s for result in results) / scale,
            fmean(result.restarts for result in results),
            fmean(result.test_wait_s for result in results) / (60 if unit == "h" else 1),
            fmean(result.long_completion_s for result in results) / scale,
        ]
        print(f"{name:30}" + "".join(f"{figure:17.1f}" for figure in figures))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("trace", nargs="?", type=Path, help="by default, a seeded month of a lab")
    source.add_argument(
        "--burst", choices=["sweep", "mixed", "heavy", "late", "squatter"], help="one user's 8 s jobs, all at once"
    )
    parser.add_argument("--seeds", type=int, default=5, help="average over seeds 1 to this (default 5)")
    args = parser.parse_args()
    seeds = range(1, max(1, args.seeds) + 1)
    if args.burst == "squatter":
        report([burst("mixed", seed) for seed in seeds], "s", SQUATTER_MIB)
    elif args.burst:
        report([burst(args.burst, seed) for seed in seeds], "s")
    elif args.trace:
        try:
            report([read_trace(args.trace)], "h")
        except KeyError as error:
            parser.error(f"{args.trace} has no column {error}")
        except (OSError, ValueError) as error:
            parser.error(f"cannot replay {args.trace}: {error}")
    else:
        report([lab(seed) for seed in seeds], "h")


if __name__ == "__main__":
    main()
