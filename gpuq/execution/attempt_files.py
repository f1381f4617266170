"""The files through which the daemon hands an attempt to a worker and learns its result.

    ID.launch    the launch file: what to run
    ID.brief     the control file: the time limit, an order to stop, and the usage so far
    ID.STAGE     the stage file, which is renamed as the attempt moves on, and in the end holds its result

Only one process can rename a file away, so an attempt is launched at most once, and one listing of the
folder gives the stage of every attempt. All space is taken up front, so a full disk loses no result.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from gpuq.host.processes import ProcessId
from gpuq.models.attempt_files import ControlFile, LaunchFile, ResultFile
from gpuq.models.base import Record

_SLOT_BYTES = 4096


class Stage(StrEnum):
    OFFERED = "offered"
    CLAIMED = "claimed"  # by a worker, and certainly not launched
    LAUNCHED = "launched"
    FAILING = "failing"  # a result is written, and the worker waits to hear whether others are to blame
    ENDED = "ended"
    ATTACHED = "attached"  # to a client, for all its life


_STAGES = frozenset(Stage)


@dataclass(frozen=True)
class StageFile:
    id: str
    stage: Stage
    worker: ProcessId | None = None
    leader: ProcessId | None = None  # the job's first process

    @property
    def file_name(self) -> str:
        numbers = [*(self.worker or ()), *(self.leader or ())]
        return ".".join([self.id, self.stage, *map(str, numbers)])


class _Edits(Record):
    changed: tuple[int, ...]


class AttemptFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def offer(self, launch: LaunchFile, control: ControlFile) -> StageFile:
        claim = StageFile(launch.job.attempt_id, Stage.ATTACHED if launch.job.holder else Stage.OFFERED)
        self.write_launch(launch)
        self._write(f"{claim.id}.brief", control.encode(), os.O_TRUNC)
        self._write(claim.file_name, b"", os.O_TRUNC)
        return claim

    def claims(self) -> dict[str, StageFile]:
        """The kernel lists a small folder in one step, but a large one can miss a file being renamed."""
        claims = {}
        for name in os.listdir(self._folder):
            attempt_id, stage, *rest = [*name.split("."), ""]
            if stage in _STAGES:
                numbers = [int(number) for number in rest[:-1]]
                processes = map(ProcessId, numbers[::2], numbers[1::2], strict=True)
                claims[attempt_id] = StageFile(attempt_id, Stage(stage), *processes)
        return claims

    def advance(self, claim: StageFile, stage: Stage, **processes: ProcessId | None) -> StageFile | None:
        """None if another process has moved it first."""
        moved = replace(claim, stage=stage, **processes)  # type: ignore[arg-type]
        try:
            os.rename(self._path(claim.file_name), self._path(moved.file_name))
        except FileNotFoundError:
            return None
        return moved

    def read_launch(self, attempt_id: str) -> LaunchFile | None:
        return self._read(f"{attempt_id}.launch", LaunchFile)

    def read_control(self, attempt_id: str) -> ControlFile | None:
        return self._read(f"{attempt_id}.brief", ControlFile)

    def read_result(self, claim: StageFile) -> ResultFile | None:
        return self._read(claim.file_name, ResultFile)

    def last_written(self, attempt_id: str) -> float:
        """The last time at which the attempt is known to have run, or 0."""
        with suppress(FileNotFoundError):
            return os.stat(self._path(f"{attempt_id}.brief")).st_mtime
        return 0

    def write_launch(self, launch: LaunchFile) -> None:
        self._write(f"{launch.job.attempt_id}.launch", launch.encode(), os.O_TRUNC)

    def write_control(self, attempt_id: str, control: ControlFile) -> None:
        self._write(f"{attempt_id}.brief", control.encode())

    def write_result(self, claim: StageFile, result_file: ResultFile) -> None:
        self._write(claim.file_name, result_file.encode())

    def write_edits(self, claim: StageFile, changed: tuple[int, ...]) -> None:
        """Which of a job's files had changed by its start. The stage file holds these until it has a result."""
        with suppress(OSError):
            self._write(claim.file_name, _Edits(changed=changed).encode())

    def read_edits(self, claim: StageFile) -> tuple[int, ...]:
        edits = self._read(claim.file_name, _Edits)
        return edits.changed if edits else ()

    def sync(self, claim: StageFile) -> None:
        """Unless the daemon has already stored the result and removed the file."""
        with suppress(FileNotFoundError), open(self._path(claim.file_name), "rb", buffering=0) as file:
            os.fsync(file.fileno())

    def remove(self, attempt_id: str, claim: StageFile | None) -> None:
        for name in (*([claim.file_name] if claim else []), f"{attempt_id}.brief", f"{attempt_id}.launch"):
            with suppress(FileNotFoundError):
                os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _write(self, name: str, text: bytes, flags: int = 0) -> None:
        """In place, padded with the spaces that JSON ignores. A file that someone has deleted is made again."""
        with open(os.open(self._path(name), os.O_WRONLY | os.O_CREAT | flags, 0o600), "wb") as file:
            file.write(text.ljust(max(_SLOT_BYTES, os.fstat(file.fileno()).st_size)))

    def _read[Content: Record](self, name: str, kind: type[Content]) -> Content | None:
        """None if it is gone or holds nothing yet. A read can overlap a write, so it is tried again."""
        for _ in range(3):
            with suppress(FileNotFoundError, ValueError), open(self._path(name), "rb", buffering=0) as file:
                return kind.decode(file.read())
        return None
