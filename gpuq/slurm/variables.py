"""What a Slurm script finds in its environment.

SLURM_NTASKS, SLURM_PROCID, SLURM_LOCALID and SLURM_STEP_* are left out on purpose. Lightning and JAX take them
to mean that srun has started the other processes, and then wait for those for ever.
"""

import os
import shlex
from collections.abc import Callable, Mapping

from gpuq.models.job import Job

SHIMS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bin")


def _each(names: str, value: Callable[[Job], object]) -> dict[str, Callable[[Job], object]]:
    return {f"SLURM_{name}": value for name in names.split()}


AT_START = {
    **_each("JOB_ID JOBID", lambda job: job.id),
    **_each("JOB_NAME", lambda job: job.name),
    **_each("JOB_USER", lambda job: job.account.name),
    **_each("JOB_NODELIST NODELIST", lambda _: os.uname().nodename.partition(".")[0]),
    **_each("JOB_NUM_NODES NNODES", lambda _: 1),
    **_each("NODEID", lambda _: 0),
    **_each("GPUS GPUS_ON_NODE GPUS_PER_NODE", lambda job: len(job.attempt.gpus)),
    **_each("JOB_GPUS", lambda job: ",".join(map(str, job.attempt.gpus))),
    **_each("RESTART_COUNT", lambda job: len(job.attempts) - 1),
}
OF_AN_ARRAY = {
    **_each("ARRAY_JOB_ID", lambda job: job.sweep or job.id),
    **_each("ARRAY_TASK_ID", lambda job: job.array_index),
}


def slurm_variables(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    assert job.command.batch
    rules = AT_START | (OF_AN_ARRAY if job.array_index else {})
    variables = job.command.batch.variables | {name: str(rule(job)) for name, rule in rules.items()}
    variables["PATH"] = f"{SHIMS}:{environment.get('PATH', os.defpath)}"
    # `#!/bin/bash -l` sets PATH afresh, but keeps exported functions. A real `module` is one, and stays.
    for name in ("srun", "scontrol", "module"):
        if (function := f"BASH_FUNC_{name}%%") not in environment:
            variables[function] = f'() {{  {shlex.quote(f"{SHIMS}/{name}")} "$@"\n}}'
    return variables
