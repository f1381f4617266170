"""Reads what a `--mem auto` job may hold now. gpuq/daemon/allowances.py writes it."""

import json
import os

FILE_BYTES = 4096


def read() -> "dict[str, int]":
    """In bytes, by GPU UUID. Empty if the job has none, or if the file cannot be read just now."""
    try:
        with open(os.environ["GPUQ_JOB_ALLOWANCE"], "rb", 0) as file:
            return {uuid: mib * 2**20 for uuid, mib in json.loads(file.read(FILE_BYTES).decode()).items()}
    except (KeyError, OSError, ValueError):
        return {}
