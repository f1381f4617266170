"""What the shim does with Apptainer, whose processes stay in the job's tree, but may lose its variables."""

import os
import secrets
from collections.abc import Sequence
from typing import NoReturn

from gpuq.caps.environment import outside_job
from gpuq.caps.hook.card_guard import check
from gpuq.containers.folder import ContainerFolder
from gpuq.containers.handover import hand_over
from gpuq.containers.variables import hook_variables, job_variables
from gpuq.containers.watcher import Watcher


def carry_out(program: str, words: Sequence[str], folder: ContainerFolder) -> NoReturn:
    prefix = "APPTAINER" if "apptainer" in os.path.basename(os.path.realpath(program)) else "SINGULARITY"
    check()
    folder.create()
    token = secrets.token_hex(8)
    Watcher(folder, token).start(None)
    own = {"PYTHONPATH": os.environ.get(f"{prefix}ENV_PYTHONPATH") or os.environ.get("PYTHONPATH", "")}
    # --nv shows every GPU, so the host's numbers hold inside.
    variables = job_variables() | hook_variables(folder.peaks, folder.path, token, own)
    # With the prefix, a variable passes --cleanenv but replaces the image's own, which PYTHONPATH must not.
    search_path = variables.pop("PYTHONPATH")
    os.environ[f"{prefix}ENV_PYTHONPATH" if f"{prefix}ENV_PYTHONPATH" in os.environ else "PYTHONPATH"] = search_path
    os.environ |= {f"{prefix}ENV_{name}": value for name, value in variables.items()}
    os.environ[f"{prefix}_BIND"] = ",".join(filter(None, [os.environ.get(f"{prefix}_BIND"), folder.peaks]))
    # Without gpuq's own library, which is built for the host.
    if preloaded := outside_job(os.environ).get("LD_PRELOAD"):
        os.environ["LD_PRELOAD"] = preloaded
    else:
        os.environ.pop("LD_PRELOAD", None)
    hand_over(program, words)
