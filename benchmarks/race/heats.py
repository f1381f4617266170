"""Which contenders run together, and what is recorded of them."""

import json
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.race import scoring
from benchmarks.race.lane import run_together
from benchmarks.race.queues import PREEMPT_MODES

CARDS = 4
COST_TRIALS = {
    "lone_submits": (CARDS, scoring.score_lone_submits),
    "hand_overs": (1, scoring.score_hand_overs),
    "no_ops": (CARDS, scoring.score_no_ops),
}


def race_workloads(
    prefixes: dict[str, Path], workloads: list[str], seeds: list[int], seconds: float, at_once: int, ledgers: Path
) -> Iterator[dict]:
    """A heat is one workload and seed. Its contenders run side by side, so the machine's load touches all alike."""
    ledgers.mkdir(parents=True, exist_ok=True)

    def heat(workload: str, seed: int) -> dict:
        seen = run_together(prefixes, "workload", CARDS, name=workload, seed=seed, seconds=seconds)
        (ledgers / f"{workload}-{seed}.json").write_text(json.dumps(seen))
        print(f"Raced {workload}, seed {seed}", file=sys.stderr)
        scores = {contender: scoring.score_workload(**each) for contender, each in seen.items()}
        return {"workload": workload, "seed": seed, "load": _load(), "scores": scores}

    pool = ThreadPoolExecutor(at_once)
    try:
        for future in [pool.submit(heat, workload, seed) for seed in seeds for workload in workloads]:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def race_arrivals(prefixes: dict[str, Path], seeds: list[int], seconds: float, at_once: int) -> Iterator[dict]:
    """Every queue gives out whole GPUs, and Slurm also runs with each way that it has to take one back."""
    field = {contender: prefix for contender, prefix in prefixes.items() if contender.endswith(":whole")}
    if "slurm:whole" in field:
        field |= {f"slurm:{mode}": field["slurm:whole"] for mode in PREEMPT_MODES}

    def heat(seed: int) -> dict:
        seen = run_together(field, "arrivals", CARDS, seed=seed, seconds=seconds)
        print(f"Raced arrivals, seed {seed}", file=sys.stderr)
        scores = {contender: scoring.score_arrivals(**each) for contender, each in seen.items()}
        return {"seed": seed, "load": _load(), "scores": scores}

    with ThreadPoolExecutor(at_once) as pool:
        yield from pool.map(heat, seeds if field else ())


def race_costs(prefixes: dict[str, Path], rounds: int) -> Iterator[dict]:
    """These trials need the CPU, so queues take short turns, and a different one goes first in each round."""
    by_name = {}
    for contender in prefixes:
        by_name.setdefault(contender.partition(":")[0], prefixes[contender])
    names = list(by_name)
    for number in range(rounds):
        first = number % len(names)
        scores = {name: {} for name in names}
        for trial, (cards, score) in COST_TRIALS.items():
            for name in names[first:] + names[:first]:
                (seen,) = run_together({f"{name}:whole": by_name[name]}, trial, cards).values()
                scores[name] |= score(**seen)
        print(f"Measured costs, round {number + 1}", file=sys.stderr)
        yield {"load": _load(), "scores": scores}


def _load() -> float:
    return round(os.getloadavg()[0], 1)
