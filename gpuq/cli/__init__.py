"""The `gpuq` command. Each command parses, calls and prints, and only the one asked for is loaded."""

import gc
import importlib
import io
import os
import sys
from typing import Annotated, NoReturn

lazy import typer
lazy from pydantic import ValidationError

from gpuq.errors import GpuqError, Refused
from gpuq.text import printable
lazy from gpuq import __version__
lazy from gpuq.cli.commands import MODULES, PANELS, Command, Group, explain_usage_error
lazy from gpuq.models.base import first_problem

# For these, gpuq's own options end where the job's command begins.
_TAKE_A_COMMAND = {"submit", "run"}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpuq {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print gpuq's version.")
    ] = False,
) -> None:
    """The job queue for a shared GPU workstation.

    Start with: gpuq submit --mem 8G python train.py
    """


def build(*names: str) -> typer.Typer:
    """Loads the named commands. With no names, it lists them all for --help and loads none."""
    app = typer.Typer(
        cls=Group,
        callback=_root,
        no_args_is_help=True,
        add_completion=len(names) != 1 or "_GPUQ_COMPLETE" in os.environ,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = getattr(importlib.import_module(f"gpuq.cli.{MODULES[name]}"), name.replace("-", "_"))
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            settings = {"allow_interspersed_args": name not in _TAKE_A_COMMAND}
            app.command(name, cls=Command, context_settings=settings)(command)
    for panel, commands in () if names else PANELS.items():
        for name, (_, summary) in commands.items():
            if summary:  # typer would offer even a hidden command as the correction of a typing mistake
                app.command(name, help=summary, rich_help_panel=panel)(lambda: None)
    return app


def _fail(problem: str, code: int) -> int:
    if problem:
        print(f"gpuq: {printable(problem)}", file=sys.stderr)
    return code


def _named_command(arguments: list[str]) -> list[str]:
    if not arguments and "_GPUQ_COMPLETE" in os.environ:
        # The Tab key, too, should load only the command that has been typed.
        arguments = (os.environ.get("COMP_WORDS") or os.environ.get("_TYPER_COMPLETE_ARGS", "")).split()[1:]
    return [word for word in arguments[: 2 if arguments[:1] == ["--"] else 1] if word in MODULES]


def _run(arguments: list[str]) -> int:
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:2], "--help"]
    try:
        # Imports leave no garbage, so collecting during them, or scanning their objects later, only costs time.
        gc.disable()
        app = build(*_named_command(arguments))
        gc.freeze()
        gc.enable()
        return app(arguments, prog_name="gpuq", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(explain_usage_error(error, arguments), error.exit_code)
    except GpuqError as error:
        return _fail(str(error), 2 if isinstance(error, Refused) else 1)
    except typer.Abort:
        return 1
    except ValidationError as error:  # last, because naming it loads pydantic
        return _fail(first_problem(error), 2)


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except (ImportError, SyntaxError) as error:
        code = _fail(f"gpuq's own installation is broken ({error}): install gpuq again.", 1)
    except BrokenPipeError:
        code = 1
    except OSError as error:
        code = _fail(f"{error.filename or 'The output'} cannot be used: {error.strerror}.", 1)
    sys.stderr.flush()
    # A normal exit would spend time freeing objects, and the output is flushed already.
    os._exit(code)
