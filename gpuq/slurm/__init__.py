"""Runs a cluster's sbatch script as it is."""
