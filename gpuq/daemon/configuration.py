"""The settings in force. A bad edit leaves the old ones, so it never stops a job."""

from contextlib import suppress
from pathlib import Path

from gpuq.config import read_settings
from gpuq.errors import Refused


class Configuration:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._version = self._version_on_disk()
        self.settings = read_settings(path)
        self.problem: str | None = None

    def refresh(self) -> None:
        if (version := self._version_on_disk()) != self._version:
            self._version = version
            try:
                self.settings, self.problem = read_settings(self._path), None
            except Refused as error:
                self.problem = f"{error} The earlier settings still hold."

    def _version_on_disk(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ctime_ns, status.st_size
        return None
