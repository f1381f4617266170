"""This process's pid as the host sees it, which is not os.getpid() in a container.

The driver lists processes by that pid, and gpuq looks for a process's files under it.
"""

import os

ANSWER_WITHIN_S = 5

_known: "dict[int, int]" = {}  # by os.getpid(), since a forked child has its own


def host_pid() -> int:
    own = os.getpid()
    if own not in _known:
        _known[own] = _ask(os.environ.get("GPUQ_JOB_PID_SOCKET")) or own
    return _known[own]


def _ask(path: "str | None") -> "int | None":
    """The container's watcher, on the host, answers with the pid that the kernel gives for its caller."""
    if not path:
        return None
    import socket

    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_WITHIN_S)
            connection.connect(path)
            return int(connection.recv(32))
    except (OSError, ValueError):
        return None
