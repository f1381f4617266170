"""Runs inside the job's own Python: 3.6 or later, with the standard library only and without gpuq."""
