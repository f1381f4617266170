"""The folder that holds one daemon's socket, configuration and state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LAB_FOLDER = Path("/var/lib/gpuq")


def state_folder() -> Path:
    """The caller's folder for gpuq's state. Each host has its own, since home folders are often on NFS."""
    base = os.environ.get("XDG_STATE_HOME", "")
    return (Path(base) if os.path.isabs(base) else Path.home() / ".local/state") / "gpuq" / os.uname().nodename


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lab_marker = folder / "lab"  # tells clients that root runs this daemon, so they must not start one
        self.socket = folder / "gpuq.sock"
        self.config = folder / "config.toml"
        self.daemon_log = folder / "daemon.log"
        self.pauses = folder / "pauses"  # the daemon's orders, which jobs read
        self.allowances = folder / "allowances"  # jobs read these
        self.private = folder / "private"  # only the daemon's account can enter
        self.redis = self.private / "redis"
        self.attempts = self.private / "attempts"
        self.samples = self.private / "samples"
        self.search_index = self.private / "search.sqlite"

    @classmethod
    def find(cls) -> Home:
        if named := os.environ.get("GPUQ_HOME"):
            return cls(Path(os.path.abspath(os.path.expanduser(named))))
        installed = cls(LAB_FOLDER)
        return installed if installed.is_lab else cls.personal()

    @classmethod
    def personal(cls) -> Home:
        return cls(state_folder())

    @property
    def is_lab(self) -> bool:
        return os.path.exists(self.lab_marker)

    @property
    def log_folder(self) -> Path:
        """Where the caller's jobs write by default."""
        if not self.is_lab:
            return self.folder / "logs"
        # Two lab daemons hand out the same ids, so each needs its own folder.
        return state_folder() / f"logs{str(self.folder).replace('/', '-')}"


@contextmanager
def under_umask(umask: int) -> Iterator[None]:
    before = os.umask(umask)
    try:
        yield
    finally:
        os.umask(before)


@contextmanager
def short_path(socket: Path) -> Iterator[str]:
    """A name for a socket that fits the kernel's 107 bytes, however deep its folder is."""
    folder = os.open(socket.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{socket.name}"
    finally:
        os.close(folder)
