"""The shim that a job runs when it calls a container engine: `python -m gpuq.containers ENGINE ARGUMENT...`."""

import os
import signal
import sys

from gpuq.containers.command_line import CommandLine
from gpuq.containers.handover import hand_over, remark
from gpuq.containers.shims import find_engine
lazy from gpuq.containers import apptainer, compose, docker
lazy from gpuq.containers.folder import ContainerFolder

NOT_STARTED, NOT_FOUND = 125, 127  # as docker and the shell exit


def main(engine: str, *words: str) -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not (program := find_engine(engine, os.environ)):
        remark(f"there is no {engine} on this job's PATH.")
        return NOT_FOUND
    peaks, line = os.environ.get("GPUQ_JOB_PEAKS", ""), CommandLine.parse(words)
    try:
        # A process that has outlived its job, such as a tmux server, still has the job's variables.
        if not os.path.isdir(peaks):
            hand_over(program, words)
        if engine in ("apptainer", "singularity"):
            if {"run", "exec", "shell", "start"} & set(words[:4]):
                apptainer.carry_out(program, words, ContainerFolder(peaks))
        elif line.verb == "compose":
            return compose.carry_out(program, words, line.before, ContainerFolder(peaks))
        elif line.verb in ("run", "create", "exec", "start", "restart") and line.operands and not line.is_on("--help"):
            return docker.carry_out(program, words, line, ContainerFolder(peaks))
        hand_over(program, words)
    except (OSError, ValueError, LookupError) as error:  # or an answer of a kind that gpuq does not know
        remark(f"{engine} cannot be run as part of the job ({error!r}): try the command outside gpuq.")
        return NOT_STARTED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
