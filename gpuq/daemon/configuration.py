"""The settings in force. A bad edit leaves the old ones, so it never stops a job."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuq.config import read_table, settings_from, toml_key
from gpuq.errors import Refused

_READ_AT_START = {"host.shared_folder", "hosts.redis", "hosts.password_file", "hosts.ca_file", "hosts.name"}

log = logging.getLogger(__name__)


class Configuration:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._version = self._version_on_disk()
        self._table = read_table(path)
        self.settings = settings_from(self._table, path)
        self.problem: str | None = None

    def refresh(self) -> None:
        if (version := self._version_on_disk()) != self._version:
            self._version = version
            try:
                table = read_table(self._path)
                self.settings = settings_from(table, self._path)
            except Refused as error:
                self.problem = f"{error} The earlier settings still hold."
                log.warning("%s", self.problem)
                return
            if self.problem:
                log.info("%s is valid again.", self._path)
            _log_changes(dict(_values(self._table)), dict(_values(table)))
            self._table, self.problem = table, None

    def _version_on_disk(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ctime_ns, status.st_size
        return None


def _values(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _values(value, f"{prefix}{toml_key(name)}.")
        else:
            yield prefix + name, json.dumps(value, default=str)


def _log_changes(old: dict[str, str], new: dict[str, str]) -> None:
    for key in old | new:
        if old.get(key) == new.get(key):
            continue
        if key in _READ_AT_START:  # the values are not logged, since an address could hold a password
            log.info("The setting %s changed, which takes effect after `gpuq daemon restart`.", key)
        else:
            log.info("The setting %s is now %s; it was %s.", key, new.get(key, "unset"), old.get(key, "unset"))
