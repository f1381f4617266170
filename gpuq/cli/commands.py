"""The list of commands, the layout of --help, and hints for people who type another queue's commands."""

import inspect
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from typer import TyperException
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

# Each heading of --help lists its commands: the name, the module that defines that name, and the summary.
PANELS = {
    "Queue": {
        "submit": ("submit", "Queue a command, a sweep or a Slurm script."),
        "run": ("run", "Wait for a GPU, then run a command in this terminal."),
        "adopt": ("adopt", "Make a job of a process that is already running."),
        "cancel": ("change", "Stop jobs, or take them out of the queue."),
        "hold": ("change", "Keep waiting jobs from starting."),
        "pause": ("pause", "Pause running jobs between two steps."),
        "release": ("change", "Let held jobs start, and paused jobs go on."),
        "edit": ("change", "Change what a job asks for."),
        "rerun": ("rerun", "Queue ended jobs or sweeps again."),
        "requeue": ("requeue", "Stop running jobs, and queue them again under the same ids."),
        "book": ("book", "Keep GPUs for your jobs over a period, or list the bookings."),
        "wait": ("wait", "Wait for jobs or sweeps to end."),
        "slurm-path": ("slurm_path", "Print the folder with sbatch, squeue and Slurm's other commands."),
    },
    "Look": {
        "status": ("status", "List the GPUs and the jobs."),
        "show": ("show", "Show why a job waits or what it used, or a sweep's jobs."),
        "logs": ("wait", "Print a job's output."),
        "history": ("history", "Find jobs by name, user, state, period or folder."),
        "compare": ("compare", "Compare a sweep's jobs by their results."),
        "usage": ("report", "Draw a job's GPU use over time."),
        "report": ("report", "Show what each person has used."),
        "check": ("check", "Test whether that much GPU memory is free now."),
        "top": ("live", "Watch the GPUs and the jobs, live."),
        "web": ("live", "Serve a dashboard, and metrics for Prometheus."),
    },
    "Operate": {
        "daemon": ("daemon", "Start or stop the daemon."),
        "install": ("admin", "Serve every user of this machine from systemd, or upgrade."),
        "uninstall": ("admin", "Remove the services, and keep the history."),
        "clean": ("clean", "Remove your old logs, script copies and snapshots."),
        "doctor": ("admin", "Check this machine and its queue."),
        "drain": ("change", "Start no more jobs, on one GPU or on all."),
        "resume": ("change", "Start jobs again after a drain."),
        "retire": ("change", ""),  # unlisted, since a lab with one machine need not know of it
    },
}
MODULES = {name: module for commands in PANELS.values() for name, (module, _) in commands.items()}


# What people type for each command, out of habit from other queues.
_OTHER_NAMES = {
    "submit": "sbatch qsub add enqueue start",
    "run": "srun salloc exec",
    "cancel": "scancel qdel stop kill rm remove delete abort",
    "hold": "stash",
    "pause": "suspend freeze",
    "release": "unhold unpause continue",
    "edit": "update modify",
    "rerun": "retry restart resubmit",
    "status": "squeue sinfo qstat ls list ps queue jobs",
    "show": "scontrol info describe inspect",
    "logs": "log tail follow output",
    "history": "sacct search find",
    "compare": "results",
    "clean": "prune purge gc",
    "report": "sreport",
}
_SLURM_OPTIONS = {
    "--gres": "write --gpus N",
    "--wrap": "put the command itself after gpuq's options",
    "--pty": "`gpuq run` always has your terminal",
    "--hold": "`gpuq run` cannot be held, so use `gpuq submit --hold`",
    "--wait": "`gpuq run` always waits, so leave it out",
    "--job-name": "write --name",
    "--dependency": "write --after ID, or --after-any ID",
    "--cpus-per-task": "gpuq does not count cores, so leave it out",
    "--partition": "there is one queue, so leave it out",
}


def explain_usage_error(error: TyperException, arguments: Sequence[str]) -> str:
    """Returns a hint if the mistake is a common one, and otherwise typer's own message."""
    context, option = getattr(error, "ctx", None), getattr(error, "option_name", None)
    where, first = context.command_path if context else "gpuq", next(iter(arguments), "")
    word = first.strip().lower()
    if word in ("start", "stop", "restart") and len(arguments) == 1:
        return f"There is no command {first!r}: use `gpuq daemon {word}`, or see `gpuq --help` for jobs."
    if word in ("reserve", "allocate", "alloc"):
        return f"There is no command {first!r}: use `gpuq run bash` for a GPU shell, or gpuq.reserve() in Python."
    if meant := next((name for name in MODULES if word in (name, *_OTHER_NAMES.get(name, "").split())), None):
        if meant != first:
            return f"There is no command {first!r}: use `gpuq {meant}`."
    elif re.match(r"python[\d.]*$|bash$|torchrun$|.*\.(py|sh|sbatch|slurm)$", word):
        return f"{first} is not one of gpuq's commands: to queue it, put `submit` before it."
    if first in ("submit", "run") and option in _SLURM_OPTIONS:
        return f"{option} is Slurm's option: {_SLURM_OPTIONS[option]}."
    if first == "status" and len(arguments) == 2 and arguments[1].isdecimal():
        return f"status is for the whole queue: for one job, run `gpuq show {arguments[1]}`."
    problem = error.format_message().removesuffix(".")
    return problem and f"{problem} (see `{where} --help`)."


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_help(self, ctx, formatter)


def _write_help(command: Command | Group, context: Any, formatter: Any) -> None:
    """typer's own layout shows Python's type names and ranges, and has no setting to hide them."""
    usage = ["[OPTIONS]"]
    sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], "Options": []})
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperArgument) and not parameter.hidden:
            usage.append(parameter.metavar or str(parameter.name).upper())
            sections["Arguments"].append((usage[-1], parameter.help or ""))
        elif isinstance(parameter, TyperOption) and not parameter.hidden:
            sections[_heading(parameter, "Options")].append(_option_row(parameter))
    if isinstance(command, Group):
        usage.append("COMMAND ...")
        for name, member in command.commands.items():
            if not member.hidden:
                sections[_heading(member, "Commands")].append((name, (member.help or "").partition("\n")[0]))

    formatter.write_usage(context.command_path, " ".join(usage))
    formatter.write_paragraph()
    with formatter.indentation():
        # Line by line, so that each example keeps a line of its own.
        for line in inspect.cleandoc(command.help or "").replace("\b\n", "").splitlines():
            formatter.write_text(line) if line else formatter.write_paragraph()
    for heading, rows in sections.items():
        if rows:
            with formatter.section(heading):
                formatter.write_dl(rows)


def _heading(subject: object, default: str) -> str:
    panel = getattr(subject, "rich_help_panel", None)
    return panel if isinstance(panel, str) else default


def _option_row(option: TyperOption) -> tuple[str, str]:
    names = ", ".join(sorted([*option.opts, *option.secondary_opts], key=len))
    default = f" [default: {option.default}]" if option.default and option.show_default else ""
    return f"{names} {option.metavar or ''}".rstrip(), f"{option.help or ''}{default}"
