"""A checksum of the code that the daemon runs, which shows whether gpuq was upgraded under it.

A version number would miss an install from git, and file dates would miss a downgrade.
"""

import os
import zlib
from contextlib import suppress

import gpuq
from gpuq.home import Home, under_umask

_NAME = "code-stamp"


def leave(home: Home) -> None:
    """Writes the checksum. The daemon calls this as it starts, which a full disk must not prevent."""
    with suppress(OSError), under_umask(0o022):
        if not matches(home):
            (home.folder / _NAME).write_bytes(_of_this_code())


def matches(home: Home) -> bool:
    with suppress(OSError):
        return (home.folder / _NAME).read_bytes() == _of_this_code()
    return False


def _of_this_code() -> bytes:
    total = 0
    for folder, folders, files in os.walk(gpuq.__path__[0]):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(files):
            if name.endswith(".py") and not name.startswith("."):
                with open(f"{folder}/{name}", "rb", buffering=0) as file:
                    total = zlib.crc32(file.read(), total)
    return b"%08x\n" % total
