"""gpuq's own Redis: no TCP port, every write synced, and one at most for each home."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from redis import Redis, RedisError

from gpuq.errors import Unavailable
from gpuq.home import Home, short_path
from gpuq.host.systemd import REDIS_UNIT, Manager
from gpuq.protocol import peer_of
from gpuq.store.attempt_queue import SOCKET_NAME
from gpuq.store.program import find_server

CONFIGURATION = f"""\
port 0
unixsocket {SOCKET_NAME}
unixsocketperm 600
logfile redis.log
loglevel warning
save ""
appendonly yes
appendfsync always
# Start-up replays what was appended since the last rewrite, which is slower than loading the rest.
auto-aof-rewrite-percentage 25
auto-aof-rewrite-min-size 16mb
# The ids of open jobs then take 4 bytes each, and not 48.
set-max-intset-entries 200000
hz 2
"""
STOP_TIMEOUT_S = 5


def configure(folder: Path) -> None:
    """Writes redis.conf only if it differs, so that Redis can start on a full disk."""
    configuration = folder / "redis.conf"
    if not configuration.exists() or configuration.read_text() != CONFIGURATION:
        configuration.write_text(CONFIGURATION)


class RedisServer:
    """Redis is a systemd unit in a lab. Otherwise it is the daemon's child, which a later daemon can adopt."""

    def __init__(self, home: Home, connection: Redis) -> None:
        self.folder = home.redis
        self._connection = connection
        self._child: subprocess.Popen[bytes] | None = None
        self._is_unit = Manager.of_daemon() is Manager.SYSTEM

    @property
    def running(self) -> bool:
        """Redis holds the lock for as long as it lives, so no pid file can go stale."""
        if self._child and self._child.poll() is None:
            return True
        with open(self.folder / "lock", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def ensure(self) -> str | None:
        """Starts Redis if needed, and waits until it answers. Returns a report if its file had to be repaired."""
        if self._answers() or self._starts():
            return None
        report = self._repair()
        if report and self._starts():
            return report
        raise Unavailable(f"Redis does not start: see {self.folder / 'redis.log'}.")

    def _starts(self) -> bool:
        configure(self.folder)
        if self._is_unit:
            Manager.SYSTEM.systemctl("start", REDIS_UNIT)
        else:
            self.spawn()
        return self._answers()

    def spawn(self) -> None:
        with open(self.folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._child = subprocess.Popen(
                [find_server(), "./redis.conf"],
                cwd=self.folder,
                # Newer versions exit if the locale is not installed, which is common when ssh forwards one.
                env=os.environ | {"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def _answers(self) -> bool:
        """Waits for as long as Redis is running, since loading a long history takes time."""
        # A unit is active a moment before its process has the lock.
        while self.running or (self._is_unit and Manager.SYSTEM.is_active(REDIS_UNIT)):
            with suppress(RedisError):
                return bool(self._connection.ping())
            time.sleep(0.005)
        return False

    def _repair(self) -> str | None:
        """Cuts the damaged end off the append-only file, and returns a report. None if the file is not damaged."""
        # Redis 7 keeps a folder, in which only the newest file can be cut; Redis 6 keeps one file. Valkey's
        # checker, given the folder's manifest, fails on a sound snapshot.
        parts = self.folder / "appendonlydir"
        appended = parts.glob("*.incr.aof")
        target = max(appended, key=lambda path: int(path.name.split(".")[2]), default=self.folder / "appendonly.aof")
        if not target.exists() or _checker_accepts(target):
            return None
        files = list(parts.iterdir()) if parts.exists() else [target]
        backup = self.folder / time.strftime("damaged-%Y%m%d-%H%M%S")
        backup.mkdir()
        for file in files:
            shutil.copy(file, backup)
        size = _total_size(files)
        if not _checker_accepts("--fix", target):
            shutil.rmtree(backup)
            raise Unavailable(f"{target} is damaged beyond repair: restore {self.folder}, or move it away.")
        dropped = size - _total_size(files)
        return f"Redis's file was damaged, and its last {dropped:,} bytes were dropped (a copy is in {backup})"

    def remove_backups(self, before: float) -> None:
        """Backups contain users' environments, so they are kept no longer than those are."""
        for backup in self.folder.glob("damaged-*"):
            if backup.stat().st_mtime < before:
                shutil.rmtree(backup)

    def stop(self) -> None:
        """Every write is already on disk, so a Redis that does not exit can be killed."""
        if self._is_unit:
            return  # systemd stops it, after the jobs
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            with short_path(self.folder / SOCKET_NAME) as path:
                probe.connect(path)
            pid = peer_of(probe)[0]
            for number in (signal.SIGTERM, signal.SIGKILL):
                os.kill(pid, number)
                deadline = time.monotonic() + STOP_TIMEOUT_S
                while time.monotonic() < deadline:
                    if not self.running:
                        return
                    time.sleep(0.005)
        if self._child:
            self._child.kill()


def _checker_accepts(*arguments: str | Path) -> bool:
    """The checker is the server under another name, so it is there even if only the server is on PATH."""
    done = subprocess.run(["redis-check-aof", *arguments], executable=find_server(), input=b"y\n", capture_output=True)
    return not done.returncode


def _total_size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)
