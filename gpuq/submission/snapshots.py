"""Copies a job's code in the client: a Slurm script, or the code under a folder, with links to the data."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

lazy from filelock import FileLock

from gpuq.errors import Refused, Unavailable
from gpuq.execution.code import CODE_SUFFIXES, read_small
from gpuq.units import MIB

MAX_MIB = 32
MAX_ENTRIES = 10_000
MAX_VISITED = 200_000
MAX_DEPTH = 32
DATA_FOLDER_ENTRIES = 2000  # a folder with more is a data set
KEEP_S = 7 * 86400
KEEP_UNUSED = 10
KEEP_ALL_S = 3 * 86400  # so that what failed over a weekend can be run again
# A snapshot is marked with its job's id only after the submit, so a new one is kept this long without a mark.
UNMARKED_S = 600
_SAME_MOMENT_S = 0.05
# What gpuq put in a snapshot: each file's checksum, and None for each link.
_CONTENTS = "contents.json"
_NOT_PROJECT_CODE = {"__pycache__", "node_modules", "site-packages", "wandb"}
_MARKS_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


@dataclass
class _Tree:
    root: str
    named: frozenset[str]  # copied whatever their suffix
    store: str
    files: dict[str, tuple[bytes, int]] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)
    size: int = 0
    visited: int = 0

    def add(self, folder: str = "") -> bool:
        """Adds the folder's code, and returns whether it has any. A folder with none becomes a single link."""
        copied_before, links = len(self.files), []
        for entry in self._entries(folder):
            name = os.path.join(folder, entry.name)
            if entry.is_dir(follow_symlinks=False):
                # Python would write the copy's compiled files over the original's.
                if entry.name != "__pycache__" and not (self._may_hold_code(entry, name) and self.add(name)):
                    links.append(name)
            elif not self._copy(entry, name):
                links.append(name)
        if holds_code := len(self.files) > copied_before:
            self.links += links
        if self.size > MAX_MIB * MIB or len(self.files) + len(self.links) > MAX_ENTRIES or self.visited > MAX_VISITED:
            raise Refused(
                f"{self.root} has too much for --snapshot, which takes {MAX_MIB}M of code among {MAX_ENTRIES:,} "
                "files: submit from the folder that holds just the project."
            )
        return holds_code

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        most = DATA_FOLDER_ENTRIES if folder else MAX_ENTRIES
        try:
            with os.scandir(os.path.join(self.root, folder)) as listing:
                entries = sorted(islice(listing, most + 1), key=lambda entry: entry.name)
        except OSError:
            return []
        self.visited += len(entries)
        is_other = len(entries) > most or any(entry.name in _MARKS_AN_ENVIRONMENT for entry in entries)
        return [] if folder and is_other else entries

    def _may_hold_code(self, entry: os.DirEntry[str], name: str) -> bool:
        hidden = entry.name.startswith(".") or entry.name in _NOT_PROJECT_CODE
        return not hidden and entry.path != self.store and name.count("/") < MAX_DEPTH

    def _copy(self, entry: os.DirEntry[str], name: str) -> bool:
        wanted = name.endswith(CODE_SUFFIXES) or entry.path in self.named
        if not wanted or (content := read_small(entry.path)) is None:
            return False
        self.files[name] = content, 0o700 if os.access(entry.path, os.X_OK) else 0o600
        self.size += len(content)
        return True

    def write(self, code: Path) -> None:
        for name, (content, mode) in self.files.items():
            _write(code / name, content, mode)
        for name in self.links:
            (code / name).symlink_to(os.path.join(self.root, name))


def _write(path: Path, content: bytes, mode: int = 0o600) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())  # a job outlives a power cut, and would succeed on an empty script


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _is_intact(path: Path, checksum: str | None) -> bool:
    """Whether the copy is as gpuq made it: a job can write over its code."""
    if path.is_symlink():
        return checksum is None
    return (content := read_small(str(path))) is not None and _checksum(content) == checksum


def copy_script(text: str, store: Path) -> str:
    content = text.encode(errors="surrogateescape")
    path = store / _checksum(content)
    if not _is_intact(path, path.name):
        with tempfile.TemporaryDirectory(dir=store) as folder:
            _write(draft := Path(folder, path.name), content)
            draft.replace(path)
    os.utime(path)  # `gpuq clean` goes by this
    return str(path)


def take(root: str, named: frozenset[str], store: Path) -> str:
    """Returns the copy's folder. Submits of the same code share one."""
    tree = _Tree(root, named, str(store))
    if not tree.add():
        raise Refused(f"--snapshot found no code under {root}: submit from the project's folder, or leave it out.")
    contents = {name: _checksum(content) for name, (content, _) in tree.files.items()} | dict.fromkeys(tree.links)
    digest = _checksum(json.dumps([root, contents, [mode for _, mode in tree.files.values()]]).encode())

    def is_usable(entry: Path) -> bool:
        return (entry / _CONTENTS).exists() and all(_is_intact(entry / "code" / n, c) for n, c in contents.items())

    with FileLock(store / "lock"):
        entries = (store / f"{digest}-{number}" for number in count(1))
        entry = next(entry for entry in entries if not entry.exists() or is_usable(entry))
        if not entry.exists():
            draft = store / "draft"
            shutil.rmtree(draft, ignore_errors=True)  # left by a submit that was killed
            try:
                tree.write(draft / "code")
                _write(draft / _CONTENTS, json.dumps(contents).encode())
                draft.rename(entry)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        os.utime(entry)
    return str(entry / "code")


def mark_used(snapshot: str, job_id: int) -> None:
    with suppress(OSError):  # cleaned up already, which the job will report
        Path(snapshot).with_name(f"job-{job_id}").touch()


def clean_up(store: Path, has_not_ended: Callable[[int], bool]) -> None:
    """Removes snapshots that no job needs, but keeps the latest for a while for `gpuq rerun`."""
    with FileLock(store / "lock"):
        entries = sorted(
            ((each.parent.stat().st_mtime, each.parent) for each in store.glob(f"*-*/{_CONTENTS}")), reverse=True
        )
        for rank, (used_at, entry) in enumerate(entries):
            age_s = time.time() - used_at
            jobs = [int(mark.name.removeprefix("job-")) for mark in entry.glob("job-[0-9]*")]
            stale = age_s > KEEP_S or (rank >= KEEP_UNUSED and age_s > KEEP_ALL_S)
            with suppress(Unavailable):  # its job may still run on a host that is away
                if stale and not any(map(has_not_ended, jobs)):
                    _remove(entry)


def last_used_before(store: Path, moment: float) -> Iterator[tuple[Path, int]]:
    """Each such snapshot, with the bytes that removing it would free."""
    for entry in (contents.parent for contents in store.glob(f"*-*/{_CONTENTS}")):
        with suppress(OSError, ValueError):
            if _is_unused_since(entry, moment):
                yield entry, sum(path.lstat().st_size for path in _own_files(entry))


def remove_if_unused_since(entry: Path, moment: float) -> None:
    with FileLock(entry.parent / "lock"):
        if _is_unused_since(entry, moment):
            _remove(entry)


def _is_unused_since(entry: Path, moment: float) -> bool:
    used_at = entry.stat().st_mtime
    # Making a mark dates the folder too, so a later date is from a submit that may still be on its way.
    is_marked = any(mark.stat().st_mtime >= used_at - _SAME_MOMENT_S for mark in entry.glob("job-[0-9]*"))
    return used_at < moment and (is_marked or time.time() - used_at > UNMARKED_S)


def _own_files(entry: Path) -> list[Path]:
    """Only what gpuq put there, since the rest may be a job's results."""
    contents = json.loads((entry / _CONTENTS).read_text())
    copies = [path for name, checksum in contents.items() if _is_intact(path := entry / "code" / name, checksum)]
    return [entry / _CONTENTS, *entry.glob("job-*"), *copies]


def _remove(entry: Path) -> None:
    for path in _own_files(entry):
        with suppress(OSError):
            path.unlink()
    for folder, _, _ in os.walk(entry, topdown=False):
        if os.path.basename(folder) == "__pycache__":
            shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(folder)
