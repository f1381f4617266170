"""The template from which workers are forked: a fork takes milliseconds, and shares most of its memory.

It has one thread and no connection to Redis. The daemon sends it a name and a socket for each new worker.
"""

import gc
import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import gpuq.store.lean_imports  # noqa: F401
from gpuq.errors import Unavailable
from gpuq.execution.launch import STOP_SIGNAL
from gpuq.home import Home
from gpuq.host.systemd import Manager
from gpuq.models.attempt_files import ControlFile, LaunchFile, ResultFile
from gpuq.models.settings import Settings
from gpuq.worker.link import IDLE
from gpuq.worker.rq_worker import serve
from gpuq.worker.scope import move_to_own_scope

# The daemon replaces a worker as soon as it has gone, and the next would most likely fail in the same way.
PAUSE_AFTER_FAILURE_S = 5


def _work(home: Home, name: str, link: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(STOP_SIGNAL, lambda *_: os._exit(0))  # a busy worker blocks it
    try:
        if manager := Manager.of_daemon():
            move_to_own_scope(manager, home)
    except (Unavailable, OSError) as error:
        logging.error("takes no job, since a restart of the daemon would kill it: %s", error)
        time.sleep(PAUSE_AFTER_FAILURE_S)
        return
    with suppress(ConnectionError):
        link.send(IDLE)
    serve(home, name, link)


def main() -> None:
    home = Home(Path(sys.argv[1]))
    logging.basicConfig(format="%(asctime)s worker %(process)d: %(message)s")
    # Schemas that are built here are shared by all workers, and delay no job's start.
    for record in (LaunchFile, ControlFile, ResultFile):
        record.model_rebuild()
    time.strptime("2000", "%Y")  # loads the parser with which RQ reads a job's dates
    if Manager.of_daemon():
        Settings()  # builds the schemas with which each worker reads the grace time
    # A garbage collection in a worker would touch, and so copy, every page that it shares.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        name, descriptors, _, _ = socket.recv_fds(requests, 256, 1)
        if not name:
            return
        with socket.socket(fileno=descriptors[0]) as link:
            if not os.fork():
                try:
                    requests.close()
                    _work(home, name.decode(), link)
                except Exception:
                    logging.exception("stopped by an error")
                finally:
                    os._exit(0)


main()
