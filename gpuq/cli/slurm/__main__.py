"""`python -m gpuq.cli.slurm COMMAND ...`."""

import gc
import importlib
import io
import os
import sys
from typing import NoReturn
lazy import signal
lazy import textwrap

lazy from pydantic import ValidationError

from gpuq.cli.slurm import tell
from gpuq.errors import GpuqError
from gpuq.slurm.options import AskedForHelp, Dialect
from gpuq.slurm.site import VERSION
lazy from gpuq.models.base import first_problem

_MODULES = {"sacctmgr": "accounts", "sshare": "accounts"}


def _help(summary: str, dialect: Dialect) -> str:
    letters = {name: f"-{letter}|" for letter, name in dialect.short.items()}
    options = (
        f"{letters.get(name, '')}--{name}{'=' * (name in dialect.valued)}"
        for name in sorted(dialect.valued | dialect.flags)
    )
    listed = textwrap.fill("  ".join(options), 80, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)
    return f"{summary.strip()}\n\nThis is gpuq's stand-in for Slurm's {dialect.name}. It takes:\n{listed}"


def _run(name: str, arguments: list[str]) -> int:
    gc.disable()  # imports leave no garbage
    module = importlib.import_module(f"gpuq.cli.slurm.{_MODULES.get(name, name)}")
    gc.freeze()
    gc.enable()
    try:
        return int(getattr(module, name)(arguments) or 0)
    except AskedForHelp as asked:
        print(f"slurm {VERSION}" if asked.version else _help(module.__doc__ or "", asked.dialect))
        return 0
    except GpuqError as error:
        tell(name, f"error: {error}")
    except ValidationError as error:  # last, because naming it loads pydantic
        tell(name, f"error: {first_problem(error)}")
    return 1


def main() -> NoReturn:
    name, *arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    code = 1
    try:
        result = _run(name, arguments)
        sys.stdout.flush()
        code = result
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        pass
    except OSError as error:
        tell(name, f"error: {error.filename or 'The output'} cannot be used: {error.strerror}.")
    os._exit(code)


if __name__ == "__main__":
    main()
