"""Names the container that a process outside the queue runs in."""

import functools
import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

DEFAULT_HOST = "unix:///var/run/docker.sock"
# The daemon waits for this, once for each container.
ANSWER_S = 0.5
MAX_ANSWER_BYTES = 2**20
SHORT_ID = 12
_ID = re.compile(rb"(docker|libpod)[-/]([0-9a-f]{64})")


def container_of(pid: int) -> str | None:
    """Its name if Docker tells it, and otherwise its short id. None if it is in no container, or in gpuq's own."""
    found = _engine_and_id(pid)
    if not found or found == _engine_and_id(os.getpid()):
        return None
    engine, container = found
    return (_ask_docker(container) if engine == "docker" else None) or container[:SHORT_ID]


def _engine_and_id(pid: int) -> tuple[str, str] | None:
    with suppress(OSError):
        if found := _ID.findall(Path(f"/proc/{pid}/cgroup").read_bytes()):
            return found[-1][0].decode(), found[-1][1].decode()
    return None


@functools.lru_cache(256)
def _ask_docker(container: str) -> str | None:
    """One read through the engine's socket, so that root runs no client and none of its plug-ins."""
    scheme, _, path = (os.environ.get("DOCKER_HOST") or DEFAULT_HOST).partition("://")
    if scheme != "unix":
        return None
    with suppress(OSError, ValueError, LookupError, TypeError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(ANSWER_S)
        connection.connect(path)
        connection.sendall(f"GET /containers/{container}/json HTTP/1.0\r\n\r\n".encode())
        with connection.makefile("rb") as answer:
            return str(json.loads(answer.read(MAX_ANSWER_BYTES).partition(b"\r\n\r\n")[2])["Name"]).lstrip("/")[:64]
    return None
