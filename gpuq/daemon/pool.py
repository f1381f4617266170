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
# Workers that die as they start, as they do without Redis, are not replaced faster than this.
RETRY_S = 0.5
# A new worker may wait this long for its scope. Replacing it sooner would only give a slow systemd more to do.
START_TIMEOUT_S = 30

log = logging.getLogger(__name__)


@dataclass
class _Worker:
    link: socket.socket
    since: float  # when it was started, or last became busy or idle
    config_version: int
    ready: bool  # false while it waits for its systemd scope
    busy: bool = False


class Pool:
    def __init__(self, home: Home, wake: Callable[[], None], forget: Callable[[str], None]) -> None:
        """`wake` asks for a scheduling step, and `forget` removes a worker's name from RQ."""
        self._home, self._wake, self._forget = home, wake, forget
        self._workers: dict[str, _Worker] = {}
        self._template: subprocess.Popen[bytes] | None = None
        self._template_socket: socket.socket | None = None
        self._no_starting_until = self._no_replacing_until = 0.0
        self._in_scopes = Manager.of_daemon() is not None

    def provide(self, jobs: int) -> None:
        """Starts workers until there is one for each job, plus the spares."""
        if time.monotonic() < self._no_starting_until:
            return
        try:
            for _ in range(jobs + SPARES - len(self._workers)):
                self._start_worker()
        except BlockingIOError:
            pass  # The template's socket is full, so the next call asks for the rest.
        except OSError as error:
            log.warning("No worker can be started: %s", error)
            self._no_starting_until = time.monotonic() + RETRY_S
            self._close_template()

    def trim(self, jobs: int) -> None:
        """Retires idle workers that are no longer needed, or that were set up from an older configuration."""
        before = time.monotonic() - TRIM_AFTER_S
        unused = [name for name, worker in self._workers.items() if not worker.busy and worker.since < before]
        for name in unused[: max(0, len(self._workers) - jobs - SPARES)]:
            self._retire(name)
        # A scope's stop timeout comes from the configured grace period, and cannot be changed afterwards.
        version = self._config_version()
        for name, worker in list(self._workers.items()):
            if worker.config_version != version and not worker.busy:
                self._retire(name)
                self._wake()

    def doubt_idle(self) -> None:
        """Replaces the idle workers, which may be hung, since none of them has claimed an offered attempt.

        A worker can take an attempt just as it is retired, and so leave it unclaimed. The pause breaks that loop.
        """
        if time.monotonic() > self._no_replacing_until:
            self._no_replacing_until = time.monotonic() + TRIM_AFTER_S
            self.replace_idle()

    def replace_idle(self) -> None:
        for name, worker in list(self._workers.items()):
            if not worker.busy and (worker.ready or time.monotonic() - worker.since > START_TIMEOUT_S):
                self._retire(name)

    def close(self) -> None:
        """Busy workers finish their jobs first, and stay listed in RQ until then."""
        for name, worker in list(self._workers.items()):
            (self._disconnect if worker.busy else self._retire)(name)
        self._close_template()

    def _config_version(self) -> int:
        with suppress(OSError):
            return self._home.config.stat().st_ctime_ns if self._in_scopes else 0
        return 0

    def _close_template(self) -> None:
        if self._template and self._template_socket:
            self._template_socket.close()
            self._template.kill()
            self._template.wait()
        self._template = self._template_socket = None

    def _start_worker(self) -> None:
        if not self._template_socket:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, "-P", "-m", "gpuq.worker", str(self._home.folder)]
                self._template = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            ours.setblocking(False)
            self._template_socket = ours
        name = f"gpuq-{secrets.token_hex(6)}"
        link, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._template_socket, [name.encode()], [theirs.fileno()])
        self._workers[name] = _Worker(link, time.monotonic(), self._config_version(), ready=not self._in_scopes)
        asyncio.get_running_loop().add_reader(link, self._read_link, name)

    def _read_link(self, name: str) -> None:
        worker, messages = self._workers[name], b""
        with suppress(ConnectionError):
            messages = worker.link.recv(256)
        if not messages:
            if time.monotonic() - worker.since < RETRY_S and not worker.busy:
                self._no_starting_until = time.monotonic() + RETRY_S
            self._retire(name)
        elif BUSY in messages or IDLE in messages:
            worker.busy, worker.since = messages.rfind(BUSY) > messages.rfind(IDLE), time.monotonic()
            worker.ready = True
        if not messages or messages.strip(BUSY + IDLE):
            self._wake()

    def _retire(self, name: str) -> None:
        self._disconnect(name)
        self._forget(name)

    def _disconnect(self, name: str) -> None:
        link = self._workers.pop(name).link
        asyncio.get_running_loop().remove_reader(link)
        link.close()
