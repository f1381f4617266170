"""Finds and removes what a user's old jobs left in their log folder. It runs as that user, and nowhere else."""

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpuq.client.connection import Client
from gpuq.client.search import find_jobs
from gpuq.execution.figures import as_report, reported
from gpuq.models.search import Criteria
from gpuq.submission import snapshots

_CLEANED = b"gpuq: `gpuq clean` removed this log, and kept its results\n"
# A script is copied just before its job is submitted, and until then no job is known to need it.
SUBMIT_S = 10


@dataclass(frozen=True)
class Leftover:
    kind: str
    path: Path
    size: int
    remove: Callable[[], None]


def find_leftovers(client: Client, folder: Path, before: float, now: float) -> list[Leftover]:
    """What was last used before that moment, and belongs to no job that had not ended by then."""
    found = (*_logs(folder, before), *_scripts(folder, min(before, now - SUBMIT_S)), *_snapshots(folder, before))
    if not found:  # listing a long queue takes seconds
        return []
    needed = set[str]()
    for job in find_jobs(client, Criteria(mine=True, since=before)):
        needed.update(map(os.path.basename, filter(None, (job.log, job.error_log))))
        # By name, since another host, or a link, can give the folder another path.
        needed.update(Path(copy.removesuffix("/code")).name for copy in job.copies)
    return [leftover for leftover in found if leftover.path.name not in needed]


def _old_files(folder: Path, pattern: str, before: float) -> Iterator[tuple[Path, int]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                if re.fullmatch(pattern, entry.name) and stat.S_ISREG(status.st_mode) and status.st_mtime < before:
                    yield Path(entry.path), status.st_size


def _logs(folder: Path, before: float) -> Iterator[Leftover]:
    for path, size in _old_files(folder, r"[0-9]+\.log(\.job-[0-9]+)?", before):
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(_CLEANED)) != _CLEANED:
                yield Leftover("log", path, size, partial(_remove_log, path))


def _remove_log(path: Path) -> None:
    """Reported results stay, so that `gpuq compare` still has them."""
    with path.open("rb") as file:
        figures = reported(file)
    if not figures:
        path.unlink()
        return
    # Over the old bytes and then cut, since a full disk has no room for a new file.
    with path.open("r+b") as file:
        file.write(_CLEANED + as_report(figures))
        file.truncate()


def _scripts(folder: Path, before: float) -> Iterator[Leftover]:
    for path, size in _old_files(folder / "scripts", "[0-9a-f]{20}", before):
        yield Leftover("script copy", path, size, path.unlink)


def _snapshots(folder: Path, before: float) -> Iterator[Leftover]:
    for entry, size in snapshots.last_used_before(folder / "snapshots", before):
        yield Leftover("snapshot", entry, size, partial(snapshots.remove_if_unused_since, entry, before))


def folder_leftover(kind: str, folder: Path) -> Leftover:
    size = sum(size for _, size in _old_files(folder, ".*", float("inf")))
    return Leftover(kind, folder, size, partial(shutil.rmtree, folder))
