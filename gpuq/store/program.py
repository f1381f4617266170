"""Finds Redis's program, for commands that need not load its client."""

import shutil

from gpuq.errors import Unavailable


def find_server() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise Unavailable(
        "gpuq needs redis-server or valkey-server on PATH: install one with `sudo apt install redis-server` "
        "or `conda install -c conda-forge redis-server`."
    )
