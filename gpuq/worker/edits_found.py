"""Tells the daemon, while a job runs, which of its files had changed by the start."""

from contextlib import suppress

from gpuq.attempts import AttemptFiles, Claim
from gpuq.records.base import Record


class _Edits(Record):
    changed: tuple[int, ...]


class FilesWithEdits(AttemptFiles):
    """The edits wait in the room for the outcome, which then carries them on. They cannot be read as one."""

    def write_edits(self, claim: Claim, changed: tuple[int, ...]) -> None:
        with suppress(OSError):
            self._write(claim.file_name, _Edits(changed=changed).encode())

    def read_edits(self, claim: Claim) -> tuple[int, ...]:
        edits = self._read(claim.file_name, _Edits)
        return edits.changed if edits else ()
