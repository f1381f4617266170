"""`python -m gpuq.daemon HOME [--lab] [--foreground]`.

In the background it prints why it cannot start, or nothing, and closes its output once a daemon answers.
"""

import logging
import os
import socket
import sys
from pathlib import Path

import gpuq.store.lean_imports  # noqa: F401
from gpuq.daemon.cluster import Cluster, LocalQueue
from gpuq.daemon.serving import prepare, serve
from gpuq.errors import GpuqError, Refused
from gpuq.home import Home
from gpuq.host.systemd import Manager
lazy from gpuq.cluster.multi_host import MultiHost

MAX_LOG_BYTES = 16 * 1024 * 1024
LOG_FORMAT = "%(asctime)s %(message)s"


def _make_cluster(local: LocalQueue) -> Cluster:
    return MultiHost(local) if local.configuration.settings.hosts.redis else Cluster()


def _tell_systemd(address: str | None) -> None:
    if address:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.sendto(b"READY=1", address.replace("@", "\0", 1) if address[0] == "@" else address)


def _rotate_log(home: Home) -> None:
    if home.daemon_log.exists() and home.daemon_log.stat().st_size > MAX_LOG_BYTES:
        home.daemon_log.replace(home.daemon_log.with_suffix(".log.old"))


def _in_foreground(home: Home) -> None:
    if Manager.of_daemon():
        # Error messages send people to this file, so it gets a copy of what goes to systemd's journal.
        _rotate_log(home)
        copy = logging.FileHandler(home.daemon_log)
        copy.setFormatter(logging.Formatter(LOG_FORMAT))
        logging.getLogger().addHandler(copy)
    address = os.environ.pop("NOTIFY_SOCKET", None)
    if not serve(home, _make_cluster, lambda: _tell_systemd(address)):
        raise Refused(f"A daemon already serves {home.folder}: `gpuq daemon stop` stops it.")


def _in_background(home: Home) -> None:
    if os.fork():
        os._exit(0)
    # Whoever started it may have been under `taskset`, and every job would inherit that.
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    _rotate_log(home)
    # Children get the log, and never the pipes on which the starter waits.
    with open(os.dup(1), "w") as starter, open(home.daemon_log, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            serve(home, _make_cluster, starter.close)
        except Exception as error:
            if not starter.closed:
                crashed = f"The daemon did not start: see {home.daemon_log}."
                print(error if isinstance(error, GpuqError) else crashed, file=starter)
            raise


def main() -> int:
    folder, *options = sys.argv[1:]
    home = Home(Path(folder))
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("gpuq").setLevel(logging.INFO)
    try:
        prepare(home, "--lab" in options)
        (_in_foreground if "--foreground" in options else _in_background)(home)
    except GpuqError as error:
        print(error, file=sys.stderr, flush=True)
        return 1
    except Exception:
        logging.exception("The daemon stops on an error.")
        return 1
    return 0


# A thread that waits for a stalled Redis would hold up an orderly exit for ever.
os._exit(main())
