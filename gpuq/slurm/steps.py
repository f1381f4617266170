"""What an srun inside a job asks for: its tasks, their GPUs and their variables."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuq.errors import Refused
from gpuq.slurm.options import SBATCH, Dialect, Directive, names, pairs
from gpuq.slurm.site import node_name
from gpuq.slurm.values import GPU_OPTIONS, TASK_OPTIONS, allocate, parse_count, parse_time
from gpuq.text import count

MAX_TASKS = 1024
SRUN = Dialect(
    "srun",
    valued=SBATCH.valued - names("array batch export-file gid kill-on-invalid-dep uid wait-all-nodes wrap")
    | names("cpu-bind cpu_bind jobid mpi relative slurmd-debug threads wait"),
    flags=SBATCH.flags - names("get-user-env ignore-pbs no-requeue parsable requeue test-only wait")
    | names("""
        bcast compress disable-status exact immediate kill-on-bad-exit label overlap preserve-env pty
        quit-on-interrupt resv-ports send-libs unbuffered whole x11
    """),
    short={letter: name for letter, name in SBATCH.short.items() if name != "array"}
    | pairs("""
        E=preserve-env I=immediate K=kill-on-bad-exit l=label r=relative T=threads u=unbuffered X=disable-status
    """),
)


class Step(NamedTuple):
    tasks: int
    gpus: int | None  # None if it names none, and so shares all of the job's
    gpus_per_task: int | None  # None if every task sees all of the step's
    tasks_per_gpu: int
    slots: int  # how many of the job's tasks it takes for itself
    job_tasks: int
    overlaps: bool  # it takes nothing for itself
    time_s: int | None
    grace_s: int | None  # how long the other tasks may outlive the first that ends
    stops_on_failure: bool

    def gpus_of(self, task: int, gpus: Sequence[str]) -> Sequence[str]:
        if not (self.gpus_per_task and gpus):
            return gpus
        first = task // self.tasks_per_gpu * self.gpus_per_task
        return list(dict.fromkeys(gpus[(first + place) % len(gpus)] for place in range(self.gpus_per_task)))

    def variables(self, number: int, task: int, gpus: Sequence[str], job: Mapping[str, str]) -> dict[str, str]:
        """`gpus` are those of the whole step."""
        node = node_name()
        defaults = {"JOB_ID": job["GPUQ_JOB_ID"], "NODELIST": node, "JOB_NODELIST": node, "NNODES": 1, "NODEID": 0}
        values = {name: value for name, value in defaults.items() if f"SLURM_{name}" not in job}
        values |= {"STEP_ID": number, "STEPID": number, "STEP_NODELIST": node, "STEP_NUM_NODES": 1}
        values |= {"STEP_NUM_TASKS": self.tasks, "STEP_TASKS_PER_NODE": self.tasks, "TASKS_PER_NODE": self.tasks}
        values |= {"STEP_GPUS": ",".join(gpus), "GPUS_ON_NODE": len(gpus)}
        ranks = {"NTASKS": self.tasks, "NPROCS": self.tasks, "PROCID": task, "LOCALID": task}
        # Lightning takes these to mean that every rank has been started. One task with several GPUs means to start
        # its own, and would train on one card.
        lone = self.tasks == 1 and len(gpus) > 1
        values |= {name: value for name, value in ranks.items() if not lone or f"SLURM_{name}" in job}
        if self.tasks > 1 or "SLURM_NTASKS_PER_NODE" in job:
            values["NTASKS_PER_NODE"] = self.tasks
        return {f"SLURM_{name}": str(value) for name, value in values.items()}


def plan_step(options: Mapping[str, Directive], job: Mapping[str, str], job_gpus: int) -> Step:
    """`job` is srun's environment, which gives the defaults."""

    def inherited(option: str, *variables: str) -> dict[str, Directive]:
        found = (Directive(option, job[name], f"${name}") for name in variables if job.get(name))
        return {option: first} if (first := next(found, None)) else {}

    if "container" in options:
        raise Refused("gpuq's srun starts no container: take --container out.")
    if "jobid" in options and options["jobid"].value != job["GPUQ_JOB_ID"]:
        raise Refused("gpuq's srun cannot enter another job: take --jobid out.")
    of_job = inherited("ntasks", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE")
    job_tasks, asked = allocate(of_job).tasks, dict(options)
    if not asked.keys() & TASK_OPTIONS:
        asked |= of_job
    if job_tasks > 1 and not asked.keys() & {*GPU_OPTIONS, "ntasks-per-gpu"}:
        asked |= inherited("gpus-per-task", "SLURM_GPUS_PER_TASK") or inherited(
            "ntasks-per-gpu", "SLURM_NTASKS_PER_GPU"
        )
    found = allocate(asked)
    if found.tasks > MAX_TASKS:
        raise Refused(f"A step has at most {MAX_TASKS:,} tasks: ask for fewer.")
    if (found.gpus or 0) > job_gpus:
        raise Refused(f"The step asks for {count(found.gpus or 0, 'GPU')}, and the job has {job_gpus}: give it more.")
    if found.tasks > 1 and "mpi" in options and options["mpi"].value.lower() != "none":
        raise Refused("gpuq's srun has no MPI: use mpirun, or take --mpi out if the program does not need it.")
    gpus_per_task, tasks_per_gpu = _binding(inherited("gpu-bind", "SLURM_GPU_BIND") | asked, found.gpus, found.tasks)
    takes_slots = found.gpus is None and job_tasks > 1 and bool(options.keys() & {"exclusive", "exact"})
    return Step(
        tasks=found.tasks,
        gpus=0 if "gres" in options and options["gres"].value.lower() == "none" else found.gpus,
        gpus_per_task=gpus_per_task,
        tasks_per_gpu=tasks_per_gpu,
        slots=min(found.tasks, job_tasks) if takes_slots else 0,
        job_tasks=job_tasks,
        # A step within a step would wait for what its own parent holds.
        overlaps="overlap" in options or "SLURM_STEP_ID" in job,
        time_s=parse_time(options["time"].value) if "time" in options else None,
        grace_s=parse_count(options["wait"].value, "wait", 0) or None if "wait" in options else None,
        stops_on_failure="kill-on-bad-exit" in options and options["kill-on-bad-exit"].value != "0",
    )


def _binding(options: Mapping[str, Directive], gpus: int | None, tasks: int) -> tuple[int | None, int]:
    """How many GPUs each task sees, and how many tasks in a row see the same ones."""
    if bind := options.get("gpu-bind"):
        word = re.sub("^verbose,?", "", bind.value.lower())
        if word in ("none", "closest"):
            return None, 1
        if match := re.fullmatch("(per_task|single):([1-9][0-9]{0,3})", word):
            return (1, int(match[2])) if match[1] == "single" else (int(match[2]), 1)
        # A map puts each task near its CPUs. Cores are not reserved here, so only how many share a card matters.
        if re.fullmatch("map_gpu:[0-9]+(,[0-9]+)*", word):
            cards = word.partition(":")[2].split(",")
            return 1, len(cards) // len(set(cards))
        if word and tasks > 1:
            raise bind.refusal(f"--gpu-bind={word} is not supported: write none, per_task:N, single:N or map_gpu.")
    if "gpus-per-task" in options:
        return (gpus or 0) // tasks, 1
    if "ntasks-per-gpu" in options:
        return 1, int(options["ntasks-per-gpu"].value)
    return None, 1
