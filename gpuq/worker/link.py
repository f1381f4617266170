"""A worker's socket to the daemon that started it. The daemon retires the worker by closing its end."""

import fcntl
import os
import socket
from contextlib import suppress

# The worker's messages. WAKE asks the daemon to read the attempt files.
BUSY, IDLE, WAKE = b"b", b"i", b"w"


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        # Closing raises SIGIO, which ends an idle worker at once. A busy one blocks it until its job is over.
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

    def tell(self, message: bytes) -> None:
        with suppress(OSError):
            self._connection.send(message)
