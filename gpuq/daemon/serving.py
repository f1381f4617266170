"""Prepares the state folder, and takes its lock so that only one daemon serves it."""

import asyncio
import gc
import os
import resource
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from filelock import FileLock, Timeout

from gpuq.client.connection import Client, NotRunning
from gpuq.daemon.cluster import Cluster, LocalQueue
from gpuq.daemon.core import Daemon
from gpuq.errors import Refused, Unavailable
from gpuq.home import Home
from gpuq.store import code_stamp

TAKEOVER_S = 50


def prepare(home: Home, lab: bool) -> None:
    os.umask(0o077)
    if lab and os.geteuid():
        raise Refused("A lab daemon runs jobs as their submitters, which takes root: start it with sudo.")
    if home.is_lab and not lab:
        raise Refused(f"{home.folder} belongs to a lab daemon: start it with --lab, as root.")
    try:
        os.umask(0o022 if lab else 0o077)
        home.folder.mkdir(parents=True, exist_ok=True)
        os.umask(0o077)
        status = home.folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWOTH | (stat.S_IWGRP if lab else 0)):
            raise Refused(f"{home.folder} is another user's, or others can write to it: use a GPUQ_HOME of your own.")
        for folder in (home.private, home.redis, home.attempts, home.samples):
            folder.mkdir(exist_ok=True)
        if lab:
            home.folder.chmod(0o755)
            home.lab_marker.touch()
    except OSError as error:
        raise Unavailable(f"{home.folder} cannot hold a queue ({error.strerror}): set GPUQ_HOME to another.") from None


def serve(home: Home, make_cluster: Callable[[LocalQueue], Cluster], on_ready: Callable[[], None]) -> bool:
    """Runs the daemon until it is asked to stop. Returns False at once if another daemon serves this home."""
    lock = FileLock(home.private / "daemon.lock", mode=0o600)
    if not _take(lock, home):
        return False
    code_stamp.leave(home)
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    # The lock is held until the process ends.
    asyncio.run(_serve(home, make_cluster, on_ready))
    return True


def _take(lock: FileLock, home: Home) -> bool:
    """The holder may be starting, and not yet answer; or stopping, and about to let go."""
    deadline = time.monotonic() + TAKEOVER_S
    while time.monotonic() < deadline:
        with suppress(Timeout):
            lock.acquire(timeout=0.02, poll_interval=0.005)
            return True
        with suppress(NotRunning), Client(home):
            return False
    raise Unavailable(f"Another daemon holds {home.folder} and does not answer: see {home.daemon_log}.")


async def _serve(home: Home, make_cluster: Callable[[LocalQueue], Cluster], on_ready: Callable[[], None]) -> None:
    # Loading makes no garbage, and each collection would walk all that is loaded so far.
    gc.disable()
    daemon = Daemon(home, make_cluster)
    gc.freeze()
    gc.enable()
    # A page of a search holds more objects than the default, and each collection would scan them for nothing.
    gc.set_threshold(20_000)
    await daemon.run(on_ready)
