"""`gpuq slurm-path`."""

import os

from gpuq.cli.output import remark
from gpuq.home import LAB_FOLDER
from gpuq.slurm.site import COMMANDS, LINK_NAME, real_slurm


def slurm_path() -> None:
    """Print the folder with gpuq's sbatch, srun, squeue, sacct, scancel, sinfo and scontrol.

    With it on PATH, submitit, Hydra, Snakemake and dask-jobqueue use this queue.

    \b
    export PATH=$(gpuq slurm-path):$PATH
    """
    link = LAB_FOLDER / LINK_NAME
    print(link if os.path.realpath(link) == os.path.realpath(COMMANDS) else COMMANDS)
    if real := real_slurm(os.get_exec_path()):
        remark(f"gpuq: {real} is another Slurm's: whichever comes first on PATH is used.")
