"""Slurm's commands, one to a module. gpuq/slurm/launch starts them. They have Slurm's syntax, so no typer."""

import sys

from gpuq.text import printable


def tell(command: str, text: str) -> None:
    print(f"{command}: {printable(text)}", file=sys.stderr, flush=True)
