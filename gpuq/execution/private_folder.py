"""A job's private folder in /tmp, which holds its reports and a Slurm script's SLURM_TMPDIR.

Only the job's user may remove it, since root would follow whatever links the job has left there.
"""

import os
import shutil
import subprocess
import threading
from contextlib import suppress
from typing import Any

from gpuq.models.request import Account


def scratch_folder(private_folder: str) -> str:
    return os.path.join(private_folder, "tmp")


def remove_as(account: Account, folder: str) -> None:
    """For the daemon, after a worker or client was killed. It does not wait, since the folder may hold a data set."""
    user: dict[str, Any] = {} if os.geteuid() else {"user": account.uid, "group": account.gid, "extra_groups": []}
    argv = ["/bin/sh", "-c", '[ -O "$0" ] && [ ! -h "$0" ] || exit; chmod -Rf u+rwx -- "$0"; rm -rf -- "$0"', folder]
    options = {"env": {"PATH": os.defpath}, "cwd": "/", "stderr": subprocess.DEVNULL, **user}
    threading.Thread(target=subprocess.run, args=[argv], kwargs=options, daemon=True).start()


def remove(folder: str) -> None:
    """The caller must be acting as the job's user."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.isdir(folder) and not os.path.islink(folder):
        # A copy of a read-only data set has read-only folders.
        for parent, children, _ in os.walk(folder):
            for path in (os.path.join(parent, child) for child in children):
                with suppress(OSError):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)
