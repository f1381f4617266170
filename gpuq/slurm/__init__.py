"""Slurm's language: options, directives, variables and listings. gpuq/cli/slurm has the commands that speak it."""
