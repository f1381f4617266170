"""Keeps a worker ready for each running job, and spares, so that no start waits for a fork."""

import asyncio
import logging
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from gpuq.home import Home
from gpuq.host.systemd import Manager
from gpuq.worker.link import BUSY, IDLE

SPARES = 2
TRIM_AFTER_S = 30
# Workers that die at birth, as they do without Redis, are not replaced faster than this.
RETRY_S = 0.5
# A new worker may wait this long for its scope. Replacing it sooner would only give a slow systemd more to do.
BIRTH_S = 30

log = logging.getLogger(__name__)


@dataclass
class _Worker:
    link: socket.socket
    since: float
    config_version: int
    born: bool
    busy: bool = False


class Pool:
    def __init__(self, home: Home, wake: Callable[[], None], forget: Callable[[str], None]) -> None:
        self._home, self._wake, self._forget = home, wake, forget
        self._workers: dict[str, _Worker] = {}
        self._template: subprocess.Popen[bytes] | None = None
        self._orders: socket.socket | None = None
        self._not_before = self._trusted_until = 0.0
        self._in_scopes = Manager.of_daemon() is not None

    def provide(self, jobs: int) -> None:
        if time.monotonic() < self._not_before:
            return
        try:
            for _ in range(jobs + SPARES - len(self._workers)):
                self._start_worker()
        except BlockingIOError:
            pass  # The template has all the orders that its socket holds.
        except OSError as error:
            log.warning("No worker can be started: %s", error)
            self._not_before = time.monotonic() + RETRY_S
            self._close_template()

    def trim(self, jobs: int) -> None:
        before = time.monotonic() - TRIM_AFTER_S
        unused = [name for name, worker in self._workers.items() if not worker.busy and worker.since < before]
        for name in unused[: max(0, len(self._workers) - jobs - SPARES)]:
            self._retire(name)
        # A scope's time to stop is set from the configuration once, when it is made.
        version = self._config_version()
        for name, worker in list(self._workers.items()):
            if worker.config_version != version and not worker.busy:
                self._retire(name)
                self._wake()

    def doubt_idle(self) -> None:
        """An offer went unclaimed. A worker can take one as it is retired, so this must not happen every time."""
        if time.monotonic() > self._trusted_until:
            self._trusted_until = time.monotonic() + TRIM_AFTER_S
            self.replace_idle()

    def replace_idle(self) -> None:
        for name, worker in list(self._workers.items()):
            if not worker.busy and (worker.born or time.monotonic() - worker.since > BIRTH_S):
                self._retire(name)

    def close(self) -> None:
        """Busy workers finish their jobs first."""
        for name in list(self._workers):
            self._retire(name)
        self._close_template()

    def _config_version(self) -> int:
        with suppress(OSError):
            return self._home.config.stat().st_ctime_ns if self._in_scopes else 0
        return 0

    def _close_template(self) -> None:
        if self._template and self._orders:
            self._orders.close()
            self._template.kill()
            self._template.wait()
        self._template = self._orders = None

    def _start_worker(self) -> None:
        if not self._orders:
            orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, "-P", "-m", "gpuq.worker", str(self._home.folder)]
                self._template = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            orders.setblocking(False)
            self._orders = orders
        name = f"gpuq-{secrets.token_hex(6)}"
        link, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._orders, [name.encode()], [theirs.fileno()])
        self._workers[name] = _Worker(link, time.monotonic(), self._config_version(), born=not self._in_scopes)
        asyncio.get_running_loop().add_reader(link, self._hear, name)

    def _hear(self, name: str) -> None:
        worker, words = self._workers[name], b""
        with suppress(ConnectionError):
            words = worker.link.recv(256)
        if not words:
            if time.monotonic() - worker.since < RETRY_S and not worker.busy:
                self._not_before = time.monotonic() + RETRY_S
            self._retire(name)
        elif BUSY in words or IDLE in words:
            worker.busy, worker.since = words.rfind(BUSY) > words.rfind(IDLE), time.monotonic()
            worker.born = True
        if not words or words.strip(BUSY + IDLE):
            self._wake()

    def _retire(self, name: str) -> None:
        link = self._workers.pop(name).link
        asyncio.get_running_loop().remove_reader(link)
        link.close()
        self._forget(name)
