"""A job's private folder in /tmp, which holds its reports and a Slurm script's SLURM_TMPDIR.

The caller must be acting as the job's user.
"""

import os
import shutil
from contextlib import suppress


def scratch_folder(private_folder: str) -> str:
    return os.path.join(private_folder, "tmp")


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.isdir(folder) and not os.path.islink(folder):
        # A copy of a read-only data set has read-only folders.
        for parent, children, _ in os.walk(folder):
            for path in (os.path.join(parent, child) for child in children):
                with suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)
