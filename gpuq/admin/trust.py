"""Whether root can safely run this gpuq, and every user can run it at all."""

import os
import shlex
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import gpuq
from gpuq.errors import Refused
from gpuq.host.accounts import user_name

_USE_THE_SCRIPT = "run `sudo scripts/install` from a clone, which makes a root-owned environment in /opt/gpuq"
_MAX_LINKS = 40


def code_in_use() -> list[Path]:
    """The interpreter, and every folder from which it loads modules or libraries."""
    prefixes = {sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}
    # The first entry is the command's own folder, which the service does not search.
    searched = sys.path if sys.flags.safe_path else sys.path[1:]
    return [Path(name).absolute() for name in (sys.executable, *gpuq.__path__, *sorted(prefixes), *searched)]


def require_trusted(paths: Iterable[Path], *, readable: bool) -> None:
    """Refuses unless only root can change each path, its contents and its parents.

    With `readable`, every user must also be able to read them.
    """
    pending, seen = list(paths)[::-1], set()
    while pending:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        for step in _steps_to(path):
            _check(step, readable=readable, is_parent=True)
        top = Path(os.path.realpath(path))
        for entry in (top, *top.rglob("*")) if top.exists() else ():
            if entry.is_symlink():
                pending.append(entry)
            else:
                _check(entry, readable=readable, is_parent=False)


def _steps_to(path: Path) -> Iterator[Path]:
    """Yields each path that the kernel looks up to resolve `path`. Whoever can replace one can redirect it."""
    here, ahead, links = Path("/"), list(path.parts), 0
    while ahead:
        name = ahead.pop(0)
        step = here.parent if name == ".." else here / name
        if not os.path.lexists(step):
            _check(here, readable=False, is_parent=False)  # nobody else may create it
            return
        yield step
        if not step.is_symlink():
            here = step
        elif (links := links + 1) < _MAX_LINKS:
            ahead[:0] = step.readlink().parts
        else:
            return


def _check(path: Path, *, readable: bool, is_parent: bool) -> None:
    status, quoted = path.lstat(), shlex.quote(str(path))
    mode, is_folder = status.st_mode, stat.S_ISDIR(status.st_mode)
    if status.st_uid:
        raise Refused(
            f"{path} belongs to {user_name(status.st_uid)}, who could change what the service runs as root: "
            f"{_USE_THE_SCRIPT}."
        )
    if stat.S_ISLNK(mode):
        return
    # In a sticky folder, others can add names but not replace root's. An ACL that lets someone write shows
    # in the group's bits.
    if mode & (stat.S_IWGRP | stat.S_IWOTH) and not (is_parent and mode & stat.S_ISVTX):
        raise Refused(
            f"Users other than root can write to {path}, and so change what the service runs as root: "
            f"run `sudo chmod go-w {quoted}`, or {_USE_THE_SCRIPT}."
        )
    needed = (stat.S_IXOTH if is_folder or mode & stat.S_IXUSR else 0) | (0 if is_parent else stat.S_IROTH)
    # The daemon writes bytecode under its own strict umask. Python does without any that it cannot read.
    if readable and mode & needed != needed and "__pycache__" not in path.parts:
        raise Refused(
            f"Users cannot read {path}, and their commands and jobs load gpuq from there: "
            f"run `sudo chmod o+rX {quoted}`, or {_USE_THE_SCRIPT}."
        )
