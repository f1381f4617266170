"""Streams of jobs: read from a trace, or drawn from a seed."""

import csv
import math
import random
from dataclasses import dataclass
from pathlib import Path

HOUR = 3600
DAY = 24 * HOUR
LATE_FROM = 0.8  # of a job's work


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """The truth about a job. Of these, a policy is told only the user, the command and the request."""

    id: int
    user: str
    submit_s: float
    duration_s: float  # alone on its cards
    gpus: int
    util: int
    mem_mib: int
    argv: tuple[str, ...]
    warmup_s: float = 0  # before it touches its cards
    late_mib: int | None = None  # what it needs for the last part of its work, if that is more

    @property
    def peak_mib(self) -> int:
        return self.late_mib or self.mem_mib

    @property
    def declared_mib(self) -> int:
        return math.ceil(self.peak_mib / 1024) * 1024

    @property
    def short(self) -> bool:
        return self.duration_s <= HOUR


def read_trace(path: Path) -> list[Job]:
    with path.open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: float(row["submit_s"]))
    if not rows:
        raise ValueError("it holds no jobs")
    return [
        Job(
            id=number,
            user=row["user"],
            submit_s=float(row["submit_s"]),
            duration_s=float(row["duration_s"]),
            gpus=int(row["gpus"]),
            util=int(row["util_percent"]),
            mem_mib=int(row["mem_mib"]),
            argv=("python", f"{row['model']}.py", f"--run={number}"),
        )
        for number, row in enumerate(rows, 1)
    ]


def lab(seed: int, days: int = 26, load: float = 1.3) -> list[Job]:
    """Eight people's tests, sweeps and long runs: `load` times what four whole GPUs can do in the time."""
    rng = random.Random(seed)
    models = [(2000, 3000, 10, 45)] * 5 + [(3000, 5000, 45, 100)] * 3 + [(6000, 10000, 70, 100)]
    programs = [
        (
            f"user{user}",
            f"model{number}.py",
            rng.randint(least, most),
            rng.randint(idlest, busiest),
            typical_s,
        )
        for user in range(8)
        for number, (least, most, idlest, busiest) in enumerate(rng.sample(models, 3))
        for typical_s in [rng.lognormvariate(math.log(2 * HOUR), 1.2)]
    ]
    keenness = [rng.expovariate(1) for _ in programs]
    drawn = []
    work_s = 0.0
    while work_s < load * 4 * days * DAY:
        ((user, script, mib, util, typical_s),) = rng.choices(programs, keenness)
        gpus = rng.choices([1, 2, 4], [80, 10, 10])[0]
        at = rng.uniform(0, days * DAY)
        # A sitting: a few short trials, then one run or a sweep.
        for _ in range(rng.randint(0, 3)):
            drawn.append((at, rng.lognormvariate(math.log(90), 1), user, script, gpus, mib, util))
            at += rng.expovariate(1 / 900)
        run_s = min(7 * DAY, typical_s * rng.lognormvariate(0, 1.2))
        for _ in range(rng.choices([1, 4, 16], [80, 15, 5])[0] if gpus == 1 and run_s < DAY else 1):
            drawn.append((at, run_s * rng.uniform(0.7, 1.3), user, script, gpus, mib, util))
            work_s += run_s * gpus
    return [
        Job(
            id=number,
            user=user,
            submit_s=at,
            duration_s=seconds,
            gpus=gpus,
            util=util,
            mem_mib=mib,
            argv=("python", script, f"--run={number}"),
        )
        for number, (at, seconds, user, script, gpus, mib, util) in enumerate(sorted(drawn), 1)
    ]


def burst(name: str, seed: int, seconds: float = 8) -> list[Job]:
    """One user's runs of one program, all submitted at once: `sweep`, `heavy`, `mixed` or `late`."""
    rng = random.Random(seed)
    kinds = {
        "sweep": [(48, 2100, 2700, 20, 45)],
        "late": [(36, 2100, 2700, 20, 45)],
        "heavy": [(16, 3700, 5000, 96, 100)],
        "mixed": [(24, 2000, 3000, 10, 45), (8, 3700, 5000, 90, 100)],
    }[name]
    drawn = [
        (rng.randint(least, most), rng.randint(idlest, busiest), seconds * rng.uniform(0.7, 1.3))
        for number, least, most, idlest, busiest in kinds
        for _ in range(number)
    ]
    if len(kinds) > 1:
        rng.shuffle(drawn)
    late = set(rng.sample(range(len(drawn)), len(drawn) // 3)) if name == "late" else set()
    return [
        Job(
            id=number,
            late_mib=2 * mib if number in late else None,
            user="user",
            submit_s=0,
            duration_s=work_s,
            warmup_s=work_s / 10,
            gpus=1,
            util=util,
            mem_mib=mib,
            argv=("simjob", "--mib", str(mib), "--util", str(util), "--seconds", f"{work_s:.2f}"),
        )
        for number, (mib, util, work_s) in enumerate(drawn)
    ]
