"""From taking the home's lock to letting it go."""

import asyncio
import gc
import logging
import os
import resource
import signal
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from filelock import FileLock, Timeout

from gpuq.client.connection import Client, NotRunning
from gpuq.daemon import directory
from gpuq.daemon.core import Daemon
from gpuq.daemon.names import Names
from gpuq.daemon.server import Server
from gpuq.errors import Refused, Unavailable
from gpuq.home import Home
from gpuq.store import code_stamp

TAKEOVER_S = 50
FLUSH_S = 5

log = logging.getLogger(__name__)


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


def serve(home: Home, on_ready: Callable[[], None]) -> bool:
    """Until asked to stop. False at once if another daemon serves this home."""
    lock = FileLock(home.private / "daemon.lock", mode=0o600)
    if not _take(lock, home):
        return False
    code_stamp.leave(home)
    ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    # The lock is held until the process ends.
    asyncio.run(_serve(home, on_ready))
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


async def _serve(home: Home, on_ready: Callable[[], None]) -> None:
    names = Names(home)
    # Loading makes no garbage, and each collection would walk all that is loaded so far.
    gc.disable()
    daemon = Daemon(home)
    gc.freeze()
    gc.enable()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, daemon.stop_asked.set)
    router = None
    if daemon.exchange:
        from gpuq.cluster.router import Router

        router = Router(daemon, daemon.exchange)
    server = Server(daemon, router.answer if router else None)
    daemon.pool.provide(0)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(daemon.journal.run())]
        # Before the first sample, and so before any job can take a GPU beyond its group's quota.
        await directory.learn(*daemon.job_table.accounts)
        names.apply(daemon)
        tasks += [group.create_task(names.follow(daemon)), group.create_task(daemon.monitor.run())]
        await daemon.monitor.next_sample(FLUSH_S)
        if router and daemon.exchange:
            tasks.append(group.create_task(router.run()))
            await daemon.exchange.started()
        await server.open()
        tasks += [group.create_task(daemon.tick()), group.create_task(daemon.clean_up())]
        log.info("Serving %s.", home.folder)
        on_ready()
        await daemon.stop_asked.wait()
        await _wind_down(daemon, server)
        names.save()
        for task in tasks:
            task.cancel()
    daemon.journal.server.stop()
    log.info("Stopped.")


async def _wind_down(daemon: Daemon, server: Server) -> None:
    """Running jobs need nothing that is stopped here."""
    daemon.scheduler.stopping = True
    await server.close()
    deadline = time.monotonic() + FLUSH_S
    # A job that was reported as started must really start.
    while daemon.attempts.offers_open and daemon.home.attempts.exists() and time.monotonic() < deadline:
        daemon.attempts.read_claims()
        await asyncio.sleep(0.01)
    daemon.closed = True
    daemon.pool.close()
    daemon.state.save()
    daemon.accounting.save()
    if daemon.home.redis.exists():
        await daemon.journal.synced(FLUSH_S)
    daemon.scheduler.close()
