"""A job's code: where its copies are, and whether the original was edited after the submit."""

import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise

from gpuq.models.request import MAX_WATCHED, Command, Watched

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


MAX_BYTES = 1024 * 1024
MAX_LOOKUPS = 64
# Not .json or .csv: a file that the job itself writes would raise a false alarm.
CODE_SUFFIXES = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".gin", ".R", ".jl", ".lua")
_CONFIGURATION = re.compile("conf|cfg", re.IGNORECASE)  # unless its name or its option says what it is
SHELL_SUFFIXES = (".sh", ".bash")


def read_small(path: str) -> bytes | None:
    """None unless it is a plain file that is quick to read."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
                return file.read(MAX_BYTES)
    return None


def named_files(argv: Sequence[str]) -> Iterator[str]:
    """The code that a command names, as far as its words tell."""
    if "/" in argv[0] and (not os.path.isabs(argv[0]) or argv[0].endswith(CODE_SUFFIXES)):
        yield argv[0]
    for before, word in pairwise(argv):
        if before == "-m":
            yield from (word.replace(".", "/") + end for end in (".py", "/__main__.py"))
        elif before == "-c" and " " in word:
            yield from named_in_shell(word)
        elif word.endswith(CODE_SUFFIXES) or (word.endswith(".json") and _CONFIGURATION.search(f"{before} {word}")):
            yield word.rpartition("=")[2]


def named_in_shell(text: str) -> Iterator[str]:
    words = re.split(r"""[\s"';|&<>()=]+""", re.sub(r"(?m)^[ \t]*#.*", "", text))
    return (word for word in words if word.endswith(CODE_SUFFIXES))


def watch(folder: str, names: Iterable[str], copied: bool = False) -> list[Watched]:
    watched: dict[str, Watched] = {}
    for name in islice(dict.fromkeys(names), MAX_LOOKUPS):
        path = os.path.normpath(os.path.join(folder, name))
        if len(watched) < MAX_WATCHED and (content := read_small(path)) is not None:
            watched[path] = Watched(path=path, checksum=zlib.crc32(content), copied=copied)
    return list(watched.values())


def find_changed(watched: Sequence[Watched], submitted_at: float) -> tuple[int, ...]:
    return tuple(place for place, file in enumerate(watched) if _differs(file, submitted_at))


def _differs(file: Watched, submitted_at: float) -> bool:
    if file.checksum is None:
        with suppress(OSError, ValueError):
            return os.stat(file.path).st_mtime > submitted_at
        return False
    content = read_small(file.path)
    return content is None or zlib.crc32(content) != file.checksum
