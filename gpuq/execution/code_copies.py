"""Points a command at the copies of its code. It still runs in its own folder, where its data and results are."""

import os
import re
from collections.abc import Sequence

from gpuq.models.request import Command

# `python -m` would look in the working folder first.
_RUN_MODULE = (
    "import runpy, sys; del sys.argv[0]; sys.path[:1] = [{folder!r}] + sys.path[:1] * bool(sys.path[0]); "
    "runpy.run_module(sys.argv[0], run_name='__main__', alter_sys=True)"
)


def in_snapshot(path: str, command: Command) -> str | None:
    """The copy of a file or a folder, if it has one."""
    if not command.snapshot or not path:
        return None
    inside = os.path.relpath(os.path.join(command.folder, path), command.folder)
    copy = os.path.normpath(os.path.join(command.snapshot, inside))
    # First, since it is the one call that takes a word which cannot be a path.
    if inside.split("/")[0] == ".." or not os.path.exists(copy):
        return None
    is_link = os.path.realpath(copy) != os.path.normpath(os.path.join(os.path.realpath(command.snapshot), inside))
    return None if is_link else copy


def argv_to_run(command: Command) -> tuple[str, ...]:
    argv = list(command.argv)
    if command.snapshot:
        argv = [_redirect(word, command) if place or "/" in word else word for place, word in enumerate(argv)]
        if at := _module_option(argv):
            argv[at : at + 1] = ["-c", _RUN_MODULE.format(folder=command.snapshot)]
    if script := command.script:
        argv[script.at : script.at + 1] = [script.path]
    return tuple(argv)


def _redirect(word: str, command: Command) -> str:
    option, equals, path = word.rpartition("=")
    copy = in_snapshot(path, command)
    return f"{option}{equals}{copy}" if copy and os.path.isfile(copy) else word


def _module_option(argv: Sequence[str]) -> int | None:
    if re.fullmatch(r"python[0-9.]*", os.path.basename(argv[0])):
        for place, word in enumerate(argv[1:-1], 1):
            if word == "-m":
                return place
            if not re.fullmatch("-[bBOqsuv]+", word):
                break
    return None


def search_path(command: Command, entries: str) -> str:
    """PYTHONPATH, with the project's own folders in the snapshot."""
    return os.pathsep.join(in_snapshot(entry, command) or entry for entry in entries.split(os.pathsep))
