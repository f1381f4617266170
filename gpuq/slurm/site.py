"""How this installation presents itself as a Slurm cluster."""

import os

_FOLDER = os.path.dirname(os.path.abspath(__file__))
COMMANDS = os.path.join(_FOLDER, "commands")  # what `gpuq slurm-path` prints
SHIMS = os.path.join(_FOLDER, "bin")  # what comes first on a script's PATH
NOT_FOUND = os.path.join(_FOLDER, "not-found")
# In the lab's folder, a link to COMMANDS that stays the same through upgrades.
LINK_NAME = "slurm"

CLUSTER, PARTITION = "gpuq", "main"
VERSION = "22.05.8"  # of the Slurm that the output is compared with
LISTED_AFTER_END_S = 300  # by `squeue --states=all`; Slurm's MinJobAge


def node_name() -> str:
    return os.uname().nodename.partition(".")[0]


def real_slurm(search_path: list[str]) -> str | None:
    """A command of a real Slurm in these folders, which gpuq's must not hide."""
    for folder in search_path:
        for name in ("sbatch", "srun"):
            path = os.path.join(folder, name)
            ours = os.path.exists(os.path.join(os.path.dirname(os.path.realpath(path)), "../launch"))
            if os.access(path, os.X_OK) and not ours:
                return path
    return None
