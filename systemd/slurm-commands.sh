# shellcheck shell=sh
# Written by `gpuq install --slurm-commands`. The folder goes last, and not at all beside a real Slurm, so that it
# hides none that is installed later.
command -v sbatch >/dev/null || export PATH="$PATH:@FOLDER@"
