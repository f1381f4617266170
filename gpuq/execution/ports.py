"""A port for each job, so that concurrent torchrun jobs do not meet on 29500."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

# Below the ports that people pick by hand for torchrun, and those that the kernel hands out.
PORTS = range(20000, 29000)
TRIES = 50


@contextmanager
def own_port() -> Iterator[int | None]:
    """None if none is free.

    A job binds its port late, so an abstract socket marks it as taken until then. That is seen by every
    user's gpuq on the machine, and goes with its process.
    """
    start = int.from_bytes(os.urandom(4))
    with socket.socket(socket.AF_UNIX) as mark:
        candidates = (PORTS[(start + step) % len(PORTS)] for step in range(TRIES))
        yield next((port for port in candidates if _take(port, mark)), None)


def _take(port: int, mark: socket.socket) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("", port))
        mark.bind(f"\0gpuq-port-{port}")
    except OSError:
        return False
    return True
