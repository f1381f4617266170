"""Queues a script, from a file or stdin, or a command with --wrap. For GPU memory, write --gres=gpumem:8G."""

import os
import sys
from collections import deque

from gpuq.cli.slurm import tell
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.spec import JobSpec
from gpuq.slurm.options import SBATCH, CommandLine
from gpuq.submission.command import Draft, current_environment, find_program
from gpuq.submission.script import decode_script, follow_command, follow_script, read_script
from gpuq.submission.submit import submit_draft
lazy from gpuq.client.waiting import exit_code, follow
lazy from gpuq.submission.reading import describe_reading

_OF_THE_COMMAND = ("parsable", "quiet", "test-only", "verbose", "wrap")


def sbatch(arguments: list[str]) -> int:
    line = CommandLine(arguments, SBATCH, takes_command=True)
    given = {name: option for name, option in line.options.items() if name not in _OF_THE_COMMAND}
    draft = Draft(
        argv=tuple(line.operands), spec=JobSpec(), environment=current_environment(), dry_run="test-only" in line
    )
    parsable = "parsable" in line
    if "wrap" in line:
        if line.operands or not line.value("wrap").strip():
            raise Refused("--wrap takes the whole command as one word: write --wrap='python train.py'.")
        follow_command(draft, line.value("wrap"), given)
    elif line.operands:
        name = line.operands[0]
        path = name if os.path.exists(name) else find_program(name, None, draft.submit_folder) or name
        draft.argv = (path, *line.operands[1:])
        parsable |= "parsable" in follow_script(draft, read_script(path, draft.submit_folder), given).sbatch
    else:
        if not sys.stdin or sys.stdin.isatty():
            raise Refused("There is no script: name its file, pipe it in, or give --wrap.")
        parsable |= "parsable" in follow_script(draft, decode_script(sys.stdin.buffer, "The input"), given).sbatch
    submitted, _ = submit_draft(draft)
    # A program that reads both streams as one would take a warning for the id.
    if "quiet" not in line and not (parsable and os.path.sameopenfile(1, 2) and not os.isatty(2)):
        for text in draft.warnings:
            tell("sbatch", text)
    if draft.dry_run:
        tell("sbatch", describe_reading(draft))
        return 0
    if parsable or "quiet" not in line:
        print(submitted.id if parsable else f"Submitted batch job {submitted.id}", flush=True)
    return exit_code(deque(follow(submitted.id, Home.find()), maxlen=1)[0]) if draft.wait else 0
