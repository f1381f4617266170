"""The files that processes have open for writing, and how full their disks are."""

import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

SOONEST_S, LATEST_S = 1, 30
# Processes share these on purpose, or they are not on a disk.
_NOT_RESULTS = ("/dev/", "/proc/", "/sys/", "/memfd:")
_LOCKS = (".lock", ".lck")


class OpenFile(NamedTuple):
    path: str
    device: int
    bytes: int  # on the disk
    mount: str
    free_bytes: int
    disk_bytes: int


type OpenFiles = dict[tuple[int, int], OpenFile]  # by device and inode


def files_being_written(pids: Iterable[int]) -> OpenFiles:
    files: OpenFiles = {}
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
            for link in links:
                with suppress(OSError):
                    # The link's own mode shows how the file was opened.
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        _add(link.path, files)
    return files


def _add(link: str, files: OpenFiles) -> None:
    path = os.fsencode(os.readlink(link)).decode(errors="replace")
    if not path.startswith("/") or path.startswith(_NOT_RESULTS) or path.endswith(_LOCKS):
        return
    status = os.stat(link)
    if stat.S_ISREG(status.st_mode) and (key := (status.st_dev, status.st_ino)) not in files:
        disk, mount = os.statvfs(link), path
        while not os.path.ismount(mount := os.path.dirname(mount)):
            pass
        free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
        files[key] = OpenFile(path, status.st_dev, status.st_blocks * 512, mount, free, size)


class OpenFileScanner:
    """Looks in a thread of its own, since a file server that is away makes `stat` hang."""

    def __init__(self) -> None:
        self.by_job: Mapping[int, OpenFiles] = {}
        self._thread = threading.Thread()
        self._scanned_at = 0.0

    def update(self, pids_by_job: Mapping[int, Collection[int]], youngest_s: float) -> None:
        """Looks often while a job is young, since a short one would otherwise be missed."""
        now = time.monotonic()
        if not self._thread.is_alive() and now - self._scanned_at >= min(max(youngest_s / 2, SOONEST_S), LATEST_S):
            self._scanned_at = now
            self._thread = threading.Thread(target=self._scan, args=(pids_by_job,), daemon=True)
            self._thread.start()

    def _scan(self, pids_by_job: Mapping[int, Collection[int]]) -> None:
        self.by_job = {job: files_being_written(pids) for job, pids in pids_by_job.items()}
