"""A worker's socket to the daemon that started it. Each byte wakes the daemon; closing it retires the worker."""

import fcntl
import os
import socket
from contextlib import suppress

BUSY, IDLE, NEWS = b"b", b"i", b"n"


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        # SIGIO ends an idle worker at once. A busy one blocks it until its job is over.
        fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    @property
    def closed(self) -> bool:
        try:
            return not self._connection.recv(1)
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    def tell(self, word: bytes) -> None:
        with suppress(OSError):
            self._connection.send(word)
