"""A connection to the daemon. A personal daemon is started if it is not running."""

import os
import resource
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
lazy import signal
lazy import subprocess

from gpuq.errors import Refused, Unavailable
from gpuq.home import LAB_FOLDER, Home, short_path
from gpuq.models.base import FORMAT, Record
from gpuq.protocol import HEADER, OTHER_VERSION, Answer, Message, Rerun, Shutdown, Submit, frame, peer_of
lazy from gpuq.config import read_settings
lazy from gpuq.host.processes import owner_of, read_process

# The daemon answers, or says that it is still waiting, well within this.
ANSWER_TIMEOUT_S = 60
STOP_TIMEOUT_S = 30
RESOURCE_LIMITS = 16  # how many kinds Linux has


class NotRunning(Unavailable):
    """Nothing listens on the socket."""


class Interrupted(Unavailable):
    """The daemon went away before it had answered."""


class Stopped(Interrupted):
    """The daemon was stopped on purpose."""


class Silent(Unavailable):
    """The daemon did not answer in time."""


class Client:
    def __init__(self, home: Home) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.pid = self._connect(home)
        except BaseException:
            self.socket.close()
            raise
        self.socket.settimeout(ANSWER_TIMEOUT_S)
        self._home = home

    def _connect(self, home: Home) -> int:
        try:
            with short_path(home.socket) as path:
                self.socket.connect(path)
        except FileNotFoundError, ConnectionRefusedError:
            raise NotRunning(_how_to_start(home)) from None
        except OSError as error:
            raise Unavailable(f"{home.socket} cannot be opened ({error.strerror}): check GPUQ_HOME.") from None
        pid, uid, _ = peer_of(self.socket)
        # A submit carries the whole environment, tokens included.
        if uid not in (0, os.getuid()):
            raise Unavailable(f"{home.socket} is served by another user (uid {uid}): use a GPUQ_HOME of your own.")
        return pid

    @classmethod
    def start(cls, home: Home | None = None) -> Client:
        home = home or Home.find()
        try:
            return cls(home)
        except NotRunning:
            # A daemon started from inside a job would be that job's descendant, and be killed with it.
            if home.is_lab or "GPUQ_JOB_ID" in os.environ:
                raise
        start_daemon(home, lab=False)
        return cls(home)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def call[Reply: Record](self, request: Record, reply: type[Reply]) -> Reply:
        *_, last = self.stream(request, reply)
        return last

    def stream[Reply: Record](self, request: Record, reply: type[Reply]) -> Iterator[Reply]:
        self.send(request)
        while (part := self.receive(reply)) is not None:
            yield part

    def send(self, request: Record) -> None:
        # Defaults are left out, so that an older daemon refuses a new option only when it is used.
        body = request.encode(defaults=False)
        try:
            self.socket.sendall(frame(type(request).__name__, body), socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass  # The daemon wrote its reason before it hung up, and `receive` will read it.
        except TimeoutError:
            raise self._silent() from None

    def receive[Reply: Record](self, reply: type[Reply]) -> Reply | None:
        """The next part of the answer, or None after the last."""
        version, label_length, body_length = HEADER.unpack(self._read(HEADER.size))
        if version != FORMAT:
            raise Unavailable(OTHER_VERSION)
        label, body = self._read(label_length).decode(), self._read(body_length)
        if label == Answer.REPLY:
            return reply.decode(body)
        if label == Answer.DONE:
            return None
        error = Message.decode(body)
        if label == Answer.REFUSED:
            raise Refused(error.text, error.option)
        raise Stopped(error.text) if label == Answer.STOPPING else Unavailable(error.text)

    def _read(self, size: int) -> bytes:
        data = bytearray()
        try:
            while len(data) < size and (chunk := self.socket.recv(size - len(data))):
                data += chunk
        except ConnectionError:
            pass
        except TimeoutError:
            raise self._silent() from None
        if len(data) < size:
            raise Interrupted("The daemon ended before it answered: see `gpuq status` for what was done.")
        return bytes(data)

    def _silent(self) -> Silent:
        return Silent(f"The daemon (pid {self.pid}) does not answer: see {self._home.daemon_log}.")


def ask[Reply: Record](request: Record, reply: type[Reply], home: Home | None = None) -> Reply:
    home = home or Home.find()
    with Client.start(home) as client:
        if not (_needs_worker(request) and _would_hamper_jobs(home, client.pid)):
            return client.call(request, reply)
    read_settings(home.config)  # with a mistake in it, the next daemon would not start
    stop_daemon(home)
    with Client.start(home) as client:
        return client.call(request, reply)


def _needs_worker(request: Record) -> bool:
    if isinstance(request, Submit):
        return not (request.dry_run or request.command.attached)
    return isinstance(request, Rerun)


def _would_hamper_jobs(home: Home, pid: int) -> bool:
    """Whether a personal daemon was started under `ulimit` or `nice`, which it cannot undo, and this process was not.

    This process must be no worse off in anything, or two shells could replace each other's daemon for ever.
    """
    if home.is_lab or "GPUQ_JOB_ID" in os.environ or not pid:
        return False
    with suppress(OSError):
        gains = [resource.getrlimit(kind)[1] - resource.prlimit(pid, kind)[1] for kind in range(RESOURCE_LIMITS)]
        gains.append(os.getpriority(os.PRIO_PROCESS, pid) - os.nice(0))
        if any(gains) and min(gains) >= 0:
            with open(f"/proc/{pid}/cmdline", "rb") as words:
                return b"\0--foreground" not in words.read()  # that one is a service manager's to restart
    return False


def stop_daemon(home: Home) -> str | None:
    """Returns the daemon's reply, or None if it was not running."""
    try:
        client = Client(home)
    except NotRunning:
        return None
    with client:
        process = read_process(client.pid)
        try:
            reply = client.call(Shutdown(), Message).text
        except Unavailable as error:
            if str(error) != OTHER_VERSION or not process or os.geteuid() not in (0, owner_of(client.pid)):
                raise
            process.id.signal(signal.SIGTERM)  # an upgrade must stop a daemon that speaks another protocol
            reply = "Stopped the daemon."
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while process and process.id.alive:
        if time.monotonic() > deadline:
            raise Unavailable(f"The daemon does not stop: `kill -9 {client.pid}` is safe, and loses no job.")
        time.sleep(0.005)
    return reply


def daemon_command(home: Home, lab: bool) -> list[str]:
    # -P, so that a module in the caller's folder cannot stand in for one of gpuq's.
    return [sys.executable, "-P", "-m", "gpuq.daemon", str(home.folder), *(["--lab"] if lab else [])]


def start_daemon(home: Home, lab: bool) -> None:
    """Returns once a daemon serves `home`, whoever started it."""
    command = daemon_command(home, lab)
    started = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd="/", start_new_session=True
    )
    if started.stdout or started.returncode:
        problem = (started.stdout or started.stderr).strip().rpartition("\n")[2]
        raise Unavailable(problem or f"The daemon did not start: see {home.daemon_log}.")


def _how_to_start(home: Home) -> str:
    if not home.is_lab:
        return "The daemon is not running: `gpuq daemon start` starts it."
    managed = home.folder == LAB_FOLDER and os.path.isdir("/run/systemd/system")
    command = "systemctl start gpuq" if managed else f"GPUQ_HOME={home.folder} gpuq daemon start --lab"
    return f"The lab's gpuq daemon is down (running jobs carry on): `sudo {command}` starts it."
