"""Compiles preload.c, which keeps the start-up hook in a job whose script overwrites PYTHONPATH."""

import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path

from gpuq.errors import Unavailable

COMPILE_TIMEOUT_S = 30
_SOURCE = Path(__file__).with_name("preload.c")


def library_path(folder: Path) -> Path:
    """The name includes a checksum of the source, so that an upgrade never changes the file under a running job."""
    return folder / f"preload-{zlib.crc32(_SOURCE.read_bytes()):08x}.so"


def obstacle(folder: Path) -> str | None:
    """Why the library cannot be built or loaded in that folder, and what to do about it."""
    if re.search(r"[\s:$]", str(folder)):
        return f"LD_PRELOAD cannot name a file in {folder}: use a GPUQ_HOME with no space, colon or $ in its path."
    if folder.exists() and os.statvfs(folder).f_flag & os.ST_NOEXEC:
        return f"{folder} is mounted noexec: use a GPUQ_HOME on another disk."
    if not library_path(folder).exists() and not shutil.which("cc"):
        return "There is no C compiler: install gcc, then run `gpuq daemon restart`."
    return None


def build(folder: Path) -> str:
    """Returns the library's path, and compiles it only if it is not there."""
    if cause := obstacle(folder):
        raise Unavailable(cause)
    path = library_path(folder)
    if not path.exists():
        partial = path.with_suffix(".new")
        try:
            command = ["cc", "-shared", "-fPIC", "-o", str(partial), str(_SOURCE)]
            subprocess.run(command, check=True, capture_output=True, timeout=COMPILE_TIMEOUT_S)
            partial.chmod(0o755)
            partial.replace(path)
        except OSError, subprocess.SubprocessError:
            raise Unavailable(
                f"cc cannot compile {_SOURCE}: install gcc and the C library's headers, then run `gpuq daemon restart`."
            ) from None
    return str(path)
