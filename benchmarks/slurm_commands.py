"""Times each of Slurm's commands, in turn with a typer program that does the least of its kind."""

import argparse
import compileall
import subprocess
import sys
from collections import defaultdict
from statistics import median

from benchmarks.breadth.trials import HERE, SCRIPT, milliseconds
from benchmarks.costs import new_box
from benchmarks.history import fill_store
from tests.box import ROOT
from tests.slurm.commands import sbatch, with_slurm

SIZES = {10: 10, 10_000: 100_000}  # jobs that wait, and jobs that have ended


def one_round(box, ended):
    """Yields each command, its milliseconds and those of its floor."""

    def run(*argv, **variables):
        options = {"env": box.environment | variables, "cwd": box.work, "stderr": subprocess.DEVNULL}
        done = []
        took_ms = milliseconds(lambda: done.append(subprocess.check_output(list(map(str, argv)), **options)))
        return took_ms, done[0].count(b"\n")

    job = box.queue(["true"], held=True)
    in_job = {"GPUQ_JOB_ID": str(job), "GPUQ_JOB_PEAKS": str(box.work), "GPUQ_JOB_GPUS": "0,1,2,3"}
    for name, variables in [
        ("sbatch job.sbatch", {}),
        ("sbatch --gpus=1 --wrap true", {}),
        ("srun true", {}),
        ("srun -n1 --gres=gpu:1 true, in a job", in_job),
        ("srun -n4 true, in a job", in_job),
        ("squeue", {}),
        ("squeue -j ID", {}),
        ("sacct -P -j ENDED", {}),
        ("sacct -P --name wrap", {}),
        ("sinfo", {}),
        ("scontrol show hostnames a[1-4]", {}),
        ("scontrol show job ID", {}),
        ("scontrol release ID", {}),
        ("scontrol requeue ID", {}),
        ("scontrol hold ID", {}),
        ("scancel ID", {}),
    ]:
        argv = [{"ID": job, "ENDED": ended}.get(word, word) for word in name.partition(",")[0].split()]
        took_ms, lines = run(*argv, **variables)
        yield name, took_ms, run(sys.executable, HERE / "floors.py", "rows", "--number", lines)[0]
    array = sbatch(box, "--hold --array=0-9999", "true")
    for name in ("squeue -j ARRAY", "sacct -P -o JobID,State,NodeList -j ARRAY"):
        took_ms, lines = run(*name.replace("ARRAY", str(array)).split())
        yield f"{name}, of 10,000", took_ms, run(sys.executable, HERE / "floors.py", "rows", "--number", lines)[0]
    box.gpuq("cancel", job + 1, job + 2, array)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slurm_commands", description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "gpuq", quiet=1)  # as in an installed copy
    times = defaultdict(lambda: defaultdict(list))
    for size in options.sizes:
        with new_box(history={"keep_jobs": 200_000}) as box:
            ended = fill_store(box, SIZES[size], size)
            (box.work / "job.sbatch").write_text(SCRIPT)
            with_slurm(box).start()
            for _ in range(max(1, options.rounds)):
                for name, *figures in one_round(box, ended):
                    times[name][size].append(figures)
    print("| Command |", *(f"{size:,} waiting |" for size in options.sizes))
    print("|---" * (1 + len(options.sizes)) + "|")
    for name, by_size in times.items():
        medians = (map(median, zip(*rounds, strict=True)) for rounds in by_size.values())
        print(f"| `{name}` |", *(f"{took:,.0f} ms, {took / floor:.2f}x |" for took, floor in medians))


if __name__ == "__main__":
    main()
