"""The job's variables, as a container gets them."""

import os
from collections.abc import Mapping

from gpuq.caps.environment import CHANGES, outside_job

# These describe the host. The preloaded library is built for the host's C library, and could break an image's programs.
_OF_THE_HOST = {"PATH", "PYTHONPATH", "LD_PRELOAD", "SLURM_TMPDIR", "GPUQ_SNAPSHOT"}
_OF_THE_HOST |= {CHANGES, "GPUQ_JOB_PYTHON", "GPUQ_JOB_WORKER"}
# These are passed on even where the submitter or the script gave the value.
_OWN = (
    *("GPUQ_JOB_", "GPUQ_SWEEP_", "GPUQ_ATTEMPT", "CUDA_DEVICE_", "CUDA_VISIBLE_"),
    *("XLA_PYTHON_", "TF_FORCE_GPU_", "PYTHONUNBUFFERED", "OMP_NUM_THREADS"),
)
# Each of these names a file of the daemon's orders to the hook, which the watcher copies for the container.
ORDERS = ("GPUQ_JOB_PAUSE", "GPUQ_JOB_ALLOWANCE")


def job_variables() -> dict[str, str]:
    """What gpuq set for the job. Those of the submitter and the script stay on the host."""
    submitted = outside_job(os.environ)
    return {
        name: value
        for name, value in os.environ.items()
        if name not in submitted or value != submitted[name] or name.startswith(_OWN)
        if name not in _OF_THE_HOST and not name.startswith(("BASH_FUNC_", "GPUQ_JOB_ENGINE_"))
    }


def hook_variables(peaks: str, shared: str, token: str, own: Mapping[str, str]) -> dict[str, str]:
    """`peaks` and `shared` are where the container sees those folders, and `own` are its variables so far."""
    hook = f"{shared}/hook"
    entries = [
        entry for entry in own.get("PYTHONPATH", "").split(":") if entry not in (hook, os.getenv("GPUQ_JOB_HOOK"))
    ]
    return {
        "GPUQ_JOB_PEAKS": peaks,
        "GPUQ_JOB_HOOK": hook,
        "GPUQ_JOB_PID_SOCKET": f"{shared}/{token}.sock",
        "PYTHONPATH": ":".join(filter(None, [hook, ":".join(entries)])),
        **{name: f"{shared}/{token}.{name}" for name in ORDERS if name in os.environ},
    }
