"""Runs inside the job's own Python: 3.6 or later, with the standard library only and without gpuq.

A job that runs through an upgrade loads these files by name as it needs them, so their names must not change.
"""
