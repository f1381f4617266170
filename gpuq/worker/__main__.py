"""The template from which workers are forked: a fork takes milliseconds, and shares most of its memory.

It has one thread and no connection to Redis. The daemon sends it a name and a socket for each new worker.
"""

import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path

from gpuq.home import Home
from gpuq.records.handover import Brief, Launch, Outcome
from gpuq.worker.rq_worker import serve


def main() -> None:
    home = Home(Path(sys.argv[1]))
    logging.basicConfig(format="%(asctime)s worker %(process)d: %(message)s")
    for record in (Launch, Brief, Outcome):
        record.model_rebuild()
    # A collection in a worker would touch, and so copy, every page that it shares.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        name, descriptors, _, _ = socket.recv_fds(orders, 256, 1)
        if not name:
            return
        with socket.socket(fileno=descriptors[0]) as link:
            if not os.fork():
                try:
                    orders.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    serve(home, name.decode(), link)
                except Exception:
                    logging.exception("stopped by an error")
                finally:
                    os._exit(0)


main()
