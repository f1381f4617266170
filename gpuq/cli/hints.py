"""Answers to what people type out of habit from other queues."""

import re
from collections.abc import Sequence

import typer

from gpuq.cli.commands import MODULES

_COMMANDS = {
    "submit": "sbatch qsub add enqueue start",
    "run": "srun salloc exec",
    "cancel": "scancel qdel stop kill rm remove delete abort",
    "hold": "pause stash",
    "release": "unhold",
    "edit": "update modify",
    "rerun": "retry restart requeue resubmit",
    "status": "squeue sinfo qstat ls list ps queue jobs",
    "show": "scontrol info describe inspect",
    "logs": "log tail follow output",
    "report": "sacct sreport history",
}
_OPTIONS = {
    "--gres": "write --gpus N",
    "--wrap": "put the command itself after gpuq's options",
    "--pty": "`gpuq run` always has your terminal",
    "--hold": "submit the job, then run `gpuq hold ID`",
    "--job-name": "write --name",
    "--dependency": "write --after ID, or --after-any ID",
    "--cpus-per-task": "gpuq does not count cores, so leave it out",
    "--partition": "there is one queue, so leave it out",
}


def explain(error: typer.TyperException, arguments: Sequence[str]) -> str:
    """The parser's complaint, or a better one."""
    context, option = getattr(error, "ctx", None), getattr(error, "option_name", None)
    where, first = context.command_path if context else "gpuq", next(iter(arguments), "")
    word = first.strip().lower()
    if word in ("start", "stop", "restart") and len(arguments) == 1:
        return f"There is no command {first!r}: use `gpuq daemon {word}`, or see `gpuq --help` for jobs."
    if meant := next((name for name in MODULES if word in (name, *_COMMANDS.get(name, "").split())), None):
        if meant != first:
            return f"There is no command {first!r}: use `gpuq {meant}`."
    elif re.match(r"python[\d.]*$|bash$|torchrun$|.*\.(py|sh|sbatch|slurm)$", word):
        return f"{first} is not one of gpuq's commands: to queue it, put `submit` before it."
    if first in ("submit", "run") and option in _OPTIONS:
        return f"{option} is Slurm's option: {_OPTIONS[option]}."
    if first == "status" and len(arguments) == 2 and arguments[1].isdecimal():
        return f"status is for the whole queue: for one job, run `gpuq show {arguments[1]}`."
    problem = error.format_message().removesuffix(".")
    return problem and f"{problem} (see `{where} --help`)."
