"""Inside a job, starts a step's tasks. Outside one, waits for room and runs them in this terminal."""

import os

from gpuq.cli.slurm import tell
from gpuq.errors import Refused
from gpuq.execution.steps import run_step
from gpuq.slurm.options import CommandLine
from gpuq.slurm.site import COMMANDS
from gpuq.slurm.steps import SRUN, plan_step
from gpuq.slurm.values import ALLOCATION_OPTIONS
lazy from gpuq.cli.run import run_attached
lazy from gpuq.home import Home
lazy from gpuq.models.spec import JobSpec
lazy from gpuq.protocol import Submit
lazy from gpuq.submission.command import Draft, capture, check_programs
lazy from gpuq.submission.script import follow_srun, within_ram

_NOT_IN_A_TERMINAL = ("begin", "dependency", "hold", "jobid", "signal")


def srun(arguments: list[str]) -> int:
    line = CommandLine(arguments, SRUN, takes_command=True)
    if not line.operands:
        raise Refused("There is no command: write one after the options.")
    return run_step(line) if "GPUQ_JOB_ID" in os.environ else _run_as_job(line)


def _run_as_job(line: CommandLine) -> int:
    if name := next((name for name in _NOT_IN_A_TERMINAL if name in line), None):
        raise Refused(f"--{name} is not supported for a job in this terminal: take it out, or use sbatch.")
    check_programs(line.operands, folder=line.value("chdir"))
    draft = Draft(argv=tuple(line.operands), spec=JobSpec(), environment={})
    of_job = {*ALLOCATION_OPTIONS, "job-name", "time"}
    follow_srun(draft, {name: option for name, option in line.options.items() if name in of_job})
    # The step would refuse these too, but only after the wait.
    plan_step(line.options, {"GPUQ_JOB_ID": ""}, 1 if draft.spec.gpus is None else draft.spec.gpus)
    command = capture(draft.argv, None, Home.find()).but(attached="terminal", batch=draft.batch)
    # The job keeps the time limit.
    options = [option for option in line.options.values() if option.name != "time"]
    step = [f"{COMMANDS}/srun", *(f"--{option.name}={option.value}" for option in options), "--", *line.operands]

    def run() -> int:
        while draft.warnings:
            tell("srun", draft.warnings.pop(0))
        request = Submit.from_spec(draft.spec, command, environment={})
        return run_attached(request, step, wait="immediate" not in line, quiet="quiet" in line)

    return within_ram(draft, run)
