"""What the shim does with Apptainer, whose processes stay in the job's tree, but may lose its variables."""

import os
import re
import secrets
from collections.abc import Sequence
from itertools import takewhile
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
    given, is_clean = os.environ.get(f"{prefix}ENV_PYTHONPATH"), _drops_variables(words, prefix)
    if given is None and is_clean:
        # Apptainer expands this inside the container, so the image's own entries stay.
        given = f"${{PYTHONPATH:-{folder.path}/hook}}"
    own = {"PYTHONPATH": os.environ.get("PYTHONPATH", "") if given is None else given}
    # --nv shows every GPU, so the host's numbers hold inside.
    variables = job_variables() | hook_variables(folder.peaks, folder.path, token, own)
    if given is None:  # with the prefix, it would replace the image's own
        os.environ["PYTHONPATH"] = variables.pop("PYTHONPATH")
    os.environ |= {f"{prefix}ENV_{name}": value for name, value in variables.items()}
    os.environ[f"{prefix}_BIND"] = ",".join(filter(None, [os.environ.get(f"{prefix}_BIND"), folder.peaks]))
    # Without gpuq's own library, which is built for the host.
    if preloaded := outside_job(os.environ).get("LD_PRELOAD"):
        os.environ["LD_PRELOAD"] = preloaded
    else:
        os.environ.pop("LD_PRELOAD", None)
    hand_over(program, words)


def _drops_variables(words: Sequence[str], prefix: str) -> bool:
    """Whether only variables with the prefix will reach the container."""
    options = takewhile(lambda word: not re.search(r"\.(sif|simg|img)$|://", word), words)
    typed = any(re.fullmatch("--cleanenv|--containall|--compat|-[A-Za-z]?[eC][A-Za-z]?", word) for word in options)
    return typed or any(os.environ.get(f"{prefix}_{name}") for name in ("CLEANENV", "CONTAINALL", "COMPAT"))
