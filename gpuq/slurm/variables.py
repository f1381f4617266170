"""What a Slurm script finds in its environment. gpuq/slurm/steps.py adds what srun's tasks find."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping

from gpuq.models.job import Job
from gpuq.slurm.site import CLUSTER, COMMANDS, NOT_FOUND, PARTITION, SHIMS, node_name, real_slurm


def _each(names: str, value: Callable[[Job], object]) -> dict[str, Callable[[Job], object]]:
    return {f"SLURM_{name}": value for name in names.split()}


AT_START = {
    **_each("JOB_ID JOBID", lambda job: job.id),
    **_each("JOB_NAME", lambda job: job.name),
    **_each("JOB_USER", lambda job: job.account.name),
    **_each("JOB_NODELIST NODELIST", lambda _: node_name()),
    **_each("JOB_NUM_NODES NNODES", lambda _: 1),
    **_each("CLUSTER_NAME", lambda _: CLUSTER),
    **_each("JOB_PARTITION", lambda _: PARTITION),
    **_each("NODEID", lambda _: 0),
    **_each("GPUS GPUS_ON_NODE GPUS_PER_NODE", lambda job: len(job.attempt.gpus)),
    **_each("JOB_GPUS", lambda job: ",".join(map(str, job.attempt.gpus))),
    **_each("RESTART_COUNT", lambda job: job.attempt_number - 1),
}
OF_AN_ARRAY = {
    **_each("ARRAY_JOB_ID", lambda job: job.sweep or job.id),
    **_each("ARRAY_TASK_ID", lambda job: job.array_index),
}


def slurm_variables(job: Job, environment: Mapping[str, str], scratch: str) -> dict[str, str]:
    assert job.command.batch
    rules = AT_START | (OF_AN_ARRAY if job.array_index else {})
    variables = job.command.batch.variables | {name: str(rule(job)) for name, rule in rules.items()}
    variables |= {"SLURM_TMPDIR": scratch, "SLURMD_NODENAME": node_name()}
    # srun and scontrol must act on this job. The other commands come last, so as to hide no real Slurm's.
    variables["PATH"] = f"{SHIMS}:{environment.get('PATH', os.defpath)}:{COMMANDS}"
    return variables | {name: body for name, body in _functions(job) if name not in environment}


def _functions(job: Job) -> Iterator[tuple[str, str]]:
    """`#!/bin/bash -l` sets PATH afresh, but keeps exported functions. A real `module` is one, and stays."""
    bodies = {
        "module": f'{shlex.quote(f"{SHIMS}/module")} "$@"',
        "command_not_found_handle": f'exec {shlex.quote(NOT_FOUND)} "$0: line $BASH_LINENO" "$@"',
    }
    # Otherwise srun must not be a function: after `srun ... &`, $! would be a subshell, which passes on no signal.
    shell = " ".join(job.command.argv[: job.command.script.at if job.command.script else 0])
    if re.search(r" (-[a-z]*l|--login)", shell) and real_slurm(["/usr/local/bin", "/usr/bin"]):
        bodies |= {name: f'{shlex.quote(f"{SHIMS}/{name}")} "$@"' for name in ("srun", "scontrol")}
    # As bash itself writes them, so that a job submitted from this one can tell that they are unchanged.
    return ((f"BASH_FUNC_{name}%%", f"() {{  {body}\n}}") for name, body in bodies.items())
