"""Reservations that the daemons of one machine show each other.

Each daemon keeps one file in a shared folder, and a lock on it for as long as it lives. Anyone can write
there, so what is read is only a hint: it can make a job wait, and never stops one.
"""

import fcntl
import logging
import os
import stat
import struct
import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated

from pydantic import Field

from gpuq.models.base import FORMAT, Record
from gpuq.models.spec import Size

MAX_FILES = 256
MAX_BYTES = 64 * 1024
_FLOCK = struct.Struct("hhqqi4x")

log = logging.getLogger(__name__)


class Reservation(Record):
    gpus: Annotated[tuple[str, ...], Field(max_length=64)]  # by UUID
    mib: Size | None = None  # on each; None for whole cards
    worker: int | None = None  # the job's processes are this one and its descendants


class Notice(Record):
    format: int = FORMAT
    reservations: Annotated[tuple[Reservation, ...], Field(max_length=256)]


class Neighbours:
    def __init__(self, folder: str) -> None:
        self._path = folder
        self._name = f"{os.getuid()}-{uuid.uuid4().hex}.json"
        self._folder: int | None = None
        self._file: int | None = None
        self._published: Sequence[Reservation] = ()
        self._last_read: dict[str, Notice] = {}

    def _open_folder(self) -> int | None:
        """Opens it again if a cleaner of /tmp has removed it."""
        if self._folder is not None and not os.fstat(self._folder).st_nlink:
            self.close()
        if self._folder is None and self._path:
            with suppress(OSError):
                created = False
                with suppress(FileExistsError):
                    os.mkdir(self._path)
                    created = True
                self._folder = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                if created:
                    os.fchmod(self._folder, 0o1777)
        return self._folder

    def take_turn(self) -> bool:
        """Keeps other daemons from planning until `end_turn`. False if one of them is planning now."""
        if (folder := self._open_folder()) is not None:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    def end_turn(self) -> None:
        if self._folder is not None:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def publish(self, reservations: Sequence[Reservation]) -> None:
        if (folder := self._open_folder()) is None:
            return
        if self._file is not None and not os.fstat(self._file).st_nlink:
            os.close(self._file)
            self._file, self._published = None, ()
        reservations = tuple(reservations[:256])
        if reservations == self._published:
            return
        try:
            if self._file is None:
                self._file = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, dir_fd=folder, mode=0o600)
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
                os.fchmod(self._file, 0o644)
            text = Notice(reservations=reservations).encode()
            os.pwrite(self._file, text.ljust(os.fstat(self._file).st_size), 0)
        except OSError as error:
            log.warning("Reservations cannot be shown in %s: %s", self._path, error)
        self._published = reservations

    def read(self) -> list[tuple[int, Reservation]]:
        """Each live reservation of another daemon, with that daemon's uid."""
        if (folder := self._open_folder()) is None:
            return []
        found: list[tuple[int, Reservation]] = []
        before, self._last_read = self._last_read, {}
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, MAX_FILES):
                if entry.name != self._name and (held := _read_held(folder, entry.name)):
                    uid, text = held
                    try:
                        notice = Notice.decode(text)
                    except ValueError, RecursionError:  # junk, or caught half written
                        notice = before.get(entry.name, Notice(reservations=()))
                    self._last_read[entry.name] = notice
                    found += [(uid, reservation) for reservation in notice.reservations]
        return found

    def close(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.unlink(self._name, dir_fd=self._folder)
            os.close(self._file)
        if self._folder is not None:
            os.close(self._folder)
        self._file, self._folder, self._published = None, None, ()


def _read_held(folder: int, name: str) -> tuple[int, bytes] | None:
    """The owner and text of a plain file that anyone may read and that its writer still has locked."""
    with suppress(OSError):
        if not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
            return None
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        with open(descriptor, "rb", buffering=0) as file:
            found = os.fstat(descriptor)
            if not (stat.S_ISREG(found.st_mode) and found.st_mode & stat.S_IROTH):
                return None
            lock = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
            if _FLOCK.unpack(lock)[0] != fcntl.F_UNLCK:
                return found.st_uid, file.read(MAX_BYTES)
            if found.st_uid == os.getuid():
                os.unlink(name, dir_fd=folder)  # left by a daemon of ours that was killed
    return None
