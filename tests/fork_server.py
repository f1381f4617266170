"""Runs gpuq's programs as forks of a process that has imported them, since imports are most of what they cost.

A fork runs the program's own `main`, with the arguments, environment, folder and streams of a real start. Whatever
a fork could not reproduce starts the real executable, and so does everything under FORK_SERVER=off.
"""

import ctypes
import gc
import importlib
import io
import os
import pickle
import pkgutil
import runpy
import select
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuq.models.base import Record

GPUQ = str(Path(sys.executable).with_name("gpuq"))
# The sampler is not among them: it must find its own box's driver, and the loader reads its path only at a real start.
MODULES = [[sys.executable, "-P", "-m", name] for name in ("gpuq.daemon", "gpuq.worker")]
PRELOADED = ["cli", "client", "daemon", "execution", "models", "scheduler", "store", "submission", "worker"]
STREAM_OPTIONS = {"stdin", "stdout", "stderr", "encoding", "errors", "text", "cwd"}
PROCESS_OPTIONS = {"env", "start_new_session", "user", "group", "extra_groups"}
READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_PRELOAD", "TMPDIR")
# A fork writes its own over the server's, where `ps` and /proc find them.
ARGUMENTS_BYTES = 2048
ENVIRONMENT_BYTES = 65536
PR_SET_DUMPABLE = 4


def _read_at_start(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_START)}


def _packed(words):
    return b"".join(os.fsencode(word) + b"\0" for word in words)


def _packed_environment(environment):
    return _packed(f"{name}={value}" for name, value in environment.items())


class ForkServer:
    def __init__(self, address, environment):
        self._address, self._read_at_start = address, _read_at_start(environment)

    def popen(self, argv, real=subprocess.Popen, **options):
        """Like `subprocess.Popen`."""
        environment = dict(options.get("env") or os.environ)
        if (
            (argv[0] == GPUQ or list(argv[:4]) in MODULES)
            and options.keys() <= STREAM_OPTIONS | PROCESS_OPTIONS
            and _read_at_start(environment) == self._read_at_start
            and len(_packed(argv)) < ARGUMENTS_BYTES
            and len(_packed_environment(environment)) < ENVIRONMENT_BYTES
        ):
            return _Fork(self._address, argv, **options | {"env": environment})
        return real(argv, **options)


@contextmanager
def serving(environment):
    with tempfile.TemporaryDirectory(prefix="gpuq-forks-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        with subprocess.Popen(
            [sys.executable, "-P", __file__, str(listener.fileno()), " " * ARGUMENTS_BYTES],
            env=environment | {"ROOM": " " * ENVIRONMENT_BYTES},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        ):
            listener.close()
            yield ForkServer(f"{folder}/socket", environment)


class _Fork(subprocess.Popen):
    """Not a child of this process, so the server sends two lines: its pid, and then its exit code."""

    def __init__(self, address, argv, **options):
        self._address, self._options = address, options
        super().__init__(argv, **options)

    def _execute_child(self, argv, *arguments):
        pipes = arguments[9:15]
        streams = [own if given == -1 else given for own, given in enumerate([pipes[0], pipes[3], pipes[5]])]
        folder = os.open(self._options.get("cwd") or ".", os.O_PATH)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._address)
            socket.send_fds(connection, [b"."], [*streams, folder])
            connection.sendall(pickle.dumps((argv, {name: self._options.get(name) for name in PROCESS_OPTIONS})))
            self._replies = io.FileIO(connection.detach())
        os.close(folder)
        self._close_pipe_fds(*pipes)
        self.pid = int(self._replies.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._replies], [], [], timeout)[0]:
            with self._replies:
                self.returncode = int(self._replies.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout and max(timeout, 0)) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode


def _preload():
    importlib.import_module("gpuq.store.lean_imports")  # first, as in the daemon and the workers
    for package in PRELOADED:
        for module in pkgutil.walk_packages(importlib.import_module(f"gpuq.{package}").__path__, f"gpuq.{package}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    records = [Record]
    for record in records:
        records += record.__subclasses__()
        record.model_rebuild()
    gc.freeze()


def _show_in_proc(argv, environment):
    bounds = list(map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49]))
    for text, start, end in (_packed(argv), *bounds[:2]), (_packed_environment(environment), *bounds[2:]):
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _become(connection, server):
    _, (*streams, folder), _, _ = socket.recv_fds(connection, 1, 4)
    with connection.makefile("rb") as request:
        argv, options = pickle.load(request)
    environment = options["env"]
    if options["start_new_session"]:
        os.setsid()
    os.fchdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.orig_argv = [sys.executable, *argv] if argv[0] == GPUQ else argv
    _show_in_proc(sys.orig_argv, environment)
    connection.sendall(b"%d\n" % os.getpid())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    sys.stdin = open(0, errors=sys.stdin.errors, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors=sys.stdout.errors, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors=sys.stderr.errors, closefd=False)  # noqa: SIM115
    if options["user"] is None:
        # So that the command's daemon, and the daemon's workers, are forks too.
        subprocess.Popen = _through(server)
    else:
        os.setgroups(options["extra_groups"])
        os.setgid(options["group"])
        os.setuid(options["user"])
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1)  # as an exec would, which gives the user its files in /proc
    if argv[0] == GPUQ:
        sys.argv = argv
        importlib.import_module("gpuq.cli").main()
    else:
        sys.argv = argv[3:]
        runpy.run_module(argv[3], run_name="__main__", alter_sys=True)


def _through(server):
    class Popen(subprocess.Popen):
        def __new__(cls, argv, **options):
            return server.popen(argv, **options)

    return Popen


def _answer(connection, server):
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(ConnectionError):
            connection.sendall(b"%d\n" % code)
    else:
        _become(connection, server)


def _serve(listener):
    """Until its input closes."""
    server = ForkServer(listener.getsockname(), os.environ)
    while listener in select.select([listener, 0], [], [])[0]:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with listener.accept()[0] as connection:
            if not os.fork():
                try:
                    _answer(connection, server)
                    os._exit(0)
                except SystemExit as ending:
                    sys.stdout.flush()
                    os._exit(ending.code or 0)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)


if __name__ == "__main__":
    _preload()
    _serve(socket.socket(fileno=int(sys.argv[1])))
