"""`containers`, in an attempt's peaks folder: a record of each container, and a copy of the hook.

A container can write to the peaks folder, but has this one read-only.
"""

import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gpuq.caps.environment import HOOK_FOLDER
from gpuq.containers.engine import Engine
from gpuq.models.base import Record

MAX_FILES = 1024
MAX_RECORD_BYTES = 64 * 1024
# Where a container sees this folder.
INSIDE = "/.gpuq"
# Marks that are left in the folder.
OUT_OF_RAM, LEFT_BEHIND = "out-of-ram", "left-behind"


class ContainerRecord(Record):
    """The job's word that it started a container. Each process is a pid and a start time."""

    engine: Engine
    client: tuple[int, int]
    watcher: tuple[int, int]
    # These are known once it runs.
    id: str = ""
    name: str = ""
    init: tuple[int, int] | None = None  # its first process


@dataclass(frozen=True)
class ContainerFolder:
    peaks: str

    @property
    def path(self) -> str:
        return f"{self.peaks}/containers"

    @property
    def mount_point(self) -> str:
        """Where a container sees the peaks folder. At its root, where only whoever makes it can mount anything."""
        return f"/.{os.path.basename(self.peaks)}"

    def create(self) -> None:
        """The hook is copied, since an engine may be unable to mount gpuq's own folder, as from a home on NFS."""
        if os.path.isdir(self.path):
            return
        draft = tempfile.mkdtemp(dir=self.peaks)
        os.mkdir(hook := f"{draft}/hook")
        for name in os.listdir(HOOK_FOLDER):
            if name.endswith(".py"):
                os.chmod(shutil.copyfile(f"{HOOK_FOLDER}/{name}", f"{hook}/{name}"), 0o644)
        for folder in (draft, hook):
            os.chmod(folder, 0o755)
        try:
            os.rename(draft, self.path)
        except OSError:
            shutil.rmtree(draft)
            if not os.path.isdir(self.path):  # otherwise another container of the job was quicker
                raise

    def open_to_group(self, gid: int) -> None:
        """Lets a group that is not the user's own write to the peaks folder, which takes an ACL."""
        owner, own_group, group, mask, others, nobody = 0x01, 0x04, 0x08, 0x10, 0x20, 2**32 - 1
        entries = (owner, 7, nobody), (own_group, 0, nobody), (group, 7, gid), (mask, 7, nobody), (others, 0, nobody)
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
        os.setxattr(self.peaks, "system.posix_acl_access", acl)

    def write(self, name: str, content: bytes, mode: int = 0o600) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self.path)
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
        os.rename(draft, f"{self.path}/{name}")

    def forget(self, token: str) -> None:
        """Removes the files of one container."""
        for path in Path(self.path).glob(f"{token}.*"):
            with suppress(OSError):
                path.unlink()

    def mark(self, name: str) -> None:
        with suppress(OSError):
            os.mkdir(f"{self.path}/{name}")

    def has_mark(self, name: str) -> bool:
        return os.path.lexists(f"{self.path}/{name}")

    def records(self, owner: int) -> list[ContainerRecord]:
        """Root reads these, and the job can put anything there: so no link is followed, and nothing can block."""
        with suppress(OSError), ExitStack() as opened:
            folder = None
            for name in (self.peaks, "containers"):
                folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                opened.callback(os.close, folder)
                if os.fstat(folder).st_uid != owner:
                    return []
            assert folder is not None
            entries = islice(opened.enter_context(os.scandir(folder)), MAX_FILES)
            return [record for entry in entries if entry.name.endswith(".json") for record in _read(folder, entry.name)]
        return []


def _read(folder: int, name: str) -> Iterator[ContainerRecord]:
    with suppress(OSError, ValueError, RecursionError):
        if stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb", 0) as file:
                yield ContainerRecord.decode(file.read(MAX_RECORD_BYTES) or b"")
