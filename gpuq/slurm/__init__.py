"""The language of sbatch scripts, and what they expect to find when they run."""
