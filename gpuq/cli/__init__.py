"""The `gpuq` command. Each command parses, calls and prints, and only the one asked for is loaded."""

import importlib
import io
import os
import sys
from typing import Annotated, NoReturn

import typer
from pydantic import ValidationError

from gpuq.cli.help import tidy
from gpuq.errors import GpuqError, Refused
from gpuq.records.base import first_problem
from gpuq.text import printable

# By panel of --help: each command, and the module that has a function or a group of that name.
COMMANDS = {
    "Queue": {
        "submit": "submit",
        "run": "run",
        "cancel": "change",
        "hold": "change",
        "release": "change",
        "edit": "change",
        "rerun": "submit",
        "wait": "wait",
    },
    "Look": {
        "status": "status",
        "show": "show",
        "logs": "logs",
        "usage": "usage",
        "report": "report",
        "check": "check",
        "top": "top",
        "web": "web",
    },
    "Operate": {
        "daemon": "daemon",
        "install": "install",
        "uninstall": "install",
        "doctor": "doctor",
        "drain": "drain",
        "resume": "drain",
        "retire": "drain",
    },
}
# A lab with one machine need not know of these.
_HIDDEN = {"retire"}
# gpuq's options end at the first word that is not one.
_TAKE_A_COMMAND = {"submit", "run"}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gpuq {version('gpuq-scheduler')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print gpuq's version.")
    ] = False,
) -> None:
    """The job queue for a shared GPU workstation.

    Start with: gpuq submit --mem 8G python train.py
    """


def build(only: str | None = None) -> typer.Typer:
    known = any(only in commands for commands in COMMANDS.values())
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=not known or "_GPUQ_COMPLETE" in os.environ,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for panel, commands in COMMANDS.items():
        for name, module in commands.items():
            if known and name != only:
                continue
            command = getattr(importlib.import_module(f"gpuq.cli.{module}"), name)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=panel)
            else:
                settings = {"allow_interspersed_args": name not in _TAKE_A_COMMAND}
                app.command(name, rich_help_panel=panel, context_settings=settings, hidden=name in _HIDDEN)(command)
    return app


def _fail(problem: str, code: int) -> int:
    if problem:
        print(f"gpuq: {printable(problem)}", file=sys.stderr)
    return code


def _run(arguments: list[str]) -> int:
    name = arguments[0] if arguments else None
    if not arguments and "_GPUQ_COMPLETE" in os.environ:
        # The Tab key, too, should load only the command that has been typed.
        typed = (os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")).split()
        name = typed[1] if len(typed) > 1 else None
    tidy()
    try:
        return build(name)(arguments, prog_name="gpuq", standalone_mode=False) or 0
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        problem, where = error.format_message().removesuffix("."), context.command_path if context else "gpuq"
        return _fail(problem and f"{problem} (see `{where} --help`).", error.exit_code)
    except ValidationError as error:
        return _fail(first_problem(error), 2)
    except GpuqError as error:
        return _fail(str(error), 2 if isinstance(error, Refused) else 1)
    except typer.Abort:
        return 1


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        code = 1
    except OSError as error:
        code = _fail(f"{error.filename or 'The output'} cannot be used: {error.strerror}.", 1)
    sys.stderr.flush()
    # Tearing the interpreter down takes time, and does nothing for a command that has ended.
    os._exit(code)
