#!/bin/bash
# A cluster's script, which gpuq runs as it is: gpuq submit slurm_job.sbatch [STEPS]
#SBATCH --job-name=tutorial
#SBATCH --account=my-project
#SBATCH --qos=short
#SBATCH --partition=gpu
#SBATCH --time=10:00
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=512M
#SBATCH --gpus=1
# Slurm takes the next line for a comment. Without it, the job has its GPU to itself.
#GPUQ --mem 4G

set -o errexit -o nounset -o pipefail

module purge
module load CUDA/12.6 Python/3.11
module list

# On a real card, this could be: nvidia-smi --query-gpu=timestamp,utilization.gpu --format=csv --loop=1
while date; do sleep 1; done >"monitor-$SLURM_JOB_ID.log" &
monitor=$!

echo "Job $SLURM_JOB_ID ($SLURM_JOB_NAME) has GPU $CUDA_VISIBLE_DEVICES"
srun python3 fit_line.py --steps "${1:-100}"

kill -SIGINT "$monitor"
