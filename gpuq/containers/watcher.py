"""A container's watcher: a process of the job, with the user's rights, that lasts as long as the container does.

It records which process the container is, and gives the hook inside its pid on the host and the daemon's orders. It
ends with the exit code of a container that runs in the background.
"""

import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from gpuq.containers.engine import Engine
from gpuq.containers.folder import LEFT_BEHIND, OUT_OF_RAM, ContainerFolder, ContainerRecord
from gpuq.containers.running import Container
from gpuq.containers.variables import ORDERS
from gpuq.home import short_path
from gpuq.host.exit_watch import ExitWatch
from gpuq.host.processes import ProcessId, ProcessTable, has_mount, read_process
from gpuq.protocol import peer_of

LABEL = "gpuq.container"
# An engine carries out a start that was asked for, even if the client has been killed since.
LATE_START_S = 10
FIRST_POLL_S, LONGEST_POLL_S = 0.05, 1.0
ORDERS_POLL_S, MAX_ORDER_BYTES = 0.05, 64 * 1024
_KILLED = 128 + signal.SIGKILL


class Watcher:
    """Made in the process that is about to be the container's client."""

    def __init__(self, folder: ContainerFolder, token: str) -> None:
        self._folder, self._token, self._client = folder, token, ProcessId.own()
        self._told_to_stop = self._client_is_done = False
        self._pid = self._reports = 0
        self._orders = {name: b"" for name in ORDERS if name in os.environ}  # as last copied
        folder.forget(token)
        self._socket = socket.socket(socket.AF_UNIX)
        with short_path(path := Path(folder.path, f"{token}.sock")) as name:
            self._socket.bind(name)
        os.chmod(path, 0o666)
        self._socket.listen(128)

    def start(self, engine: Engine | None, container: str | None = None, detached: bool = False) -> None:
        """With no `container`, it looks for the one labelled with its token. With no engine, it only tells pids."""
        self._reports, report = os.pipe()
        sys.stderr.flush()
        if pid := os.fork():
            self._pid = pid
            os.close(report)
            self._socket.close()
            os.read(self._reports, 1)  # no container may start before its watcher is on record
        else:
            self._live(engine, container, detached, report)

    def wait_for_record(self) -> None:
        """For a client that has started its container in the background."""
        os.kill(self._pid, signal.SIGALRM)
        os.read(self._reports, 1)

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    def _live(self, engine: Engine | None, container: str | None, detached: bool, report: int) -> NoReturn:
        code = 0
        try:
            self._leave_client(report)
            self._copy_orders()
            for task in (self._tell_pids, self._keep_copying_orders):
                threading.Thread(target=task, daemon=True).start()
            if engine:
                code = self._watch(engine, container, detached, report)
            else:
                os.close(report)
                ExitWatch(self._client).wait()
            self._folder.forget(self._token)
            if self._folder.has_mark(LEFT_BEHIND) and not self._folder.records(os.getuid()):
                shutil.rmtree(self._folder.peaks, ignore_errors=True)
        finally:  # after a fault its record stays, so that the container can still be stopped
            os._exit(code)

    def _leave_client(self, report: int) -> None:
        """Neither the keyboard nor a pipe that waits for the client's output may involve the watcher."""
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_told_to_stop", True))
        signal.signal(signal.SIGALRM, lambda *_: setattr(self, "_client_is_done", True))
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {report, null, self._socket.fileno()}:
            os.dup2(null, descriptor)

    def _tell_pids(self) -> None:
        while True:
            with suppress(OSError), self._socket.accept()[0] as connection:
                connection.send(str(peer_of(connection)[0]).encode())

    def _copy_orders(self) -> None:
        """They are not mounted, since an engine cannot reach a personal queue's folder in a home on NFS."""
        for name in self._orders:
            content = b""
            with suppress(OSError), open(os.environ[name], "rb", buffering=0) as file:
                content = file.read(MAX_ORDER_BYTES)
            if content != self._orders[name]:
                with suppress(OSError):
                    self._folder.write(f"{self._token}.{name}", content, 0o644)
                    self._orders[name] = content

    def _keep_copying_orders(self) -> None:
        while self._orders:
            time.sleep(ORDERS_POLL_S)
            self._copy_orders()

    def _watch(self, engine: Engine, container: str | None, detached: bool, report: int) -> int:
        began = time.time()
        record = ContainerRecord(engine=engine, client=self._client, watcher=ProcessId.own())
        self._folder.write(f"{self._token}.json", record.encode())
        os.write(report, b".")
        found = self._wait_for_start(engine, container)
        code = found["State"]["ExitCode"] if found else 0
        first = read_process(found["State"]["Pid"]) if found else None
        if found and first and has_mount(first.id.pid, self._folder.mount_point):
            record = record.but(id=found["Id"], name=found["Name"].lstrip("/"), init=first.id)
            self._folder.write(f"{self._token}.json", record.encode())
            os.close(report)
            code = self._see_out(Container(record, first.id, self._folder.mount_point), detached)
        if "GPUQ_JOB_RAM_MIB" in os.environ and not engine.is_podman and self._died_for_ram(engine, began, found):
            self._folder.mark(OUT_OF_RAM)
        elif code == _KILLED:  # the script's own `docker stop` or `docker rm -f`
            code = 0
        return code if detached else 0

    def _wait_for_start(self, engine: Engine, container: str | None) -> dict[str, Any] | None:
        """The container as the engine describes it, once it runs or never will."""
        pause_s, give_up_at = FIRST_POLL_S, None
        while True:
            time.sleep(pause_s)
            pause_s = min(1.2 * pause_s, LONGEST_POLL_S)
            is_over = self._client_is_done or not self._client.alive
            if is_over:
                give_up_at = give_up_at or time.monotonic() + LATE_START_S
            if not container:
                listed = engine.ask("ps", "--all", "--quiet", "--no-trunc", f"--filter=label={LABEL}={self._token}")
                # The oldest, since nobody could copy the label before there was one.
                container = listed.split()[-1] if listed and listed.split() else None
            found = engine.inspect("container", container) if container else None
            state = found["State"] if found else {}
            may_start = state.get("Status") in ("created", "initialized") and not state["ExitCode"]
            if state.get("Pid") or (give_up_at and (not may_start or time.monotonic() > give_up_at)):
                return found

    def _see_out(self, container: Container, detached: bool) -> int:
        waiting = container.record.engine.start("wait", container.record.id) if detached else None
        end = ExitWatch(container.init)
        if not end.wait(4 * FIRST_POLL_S) and self._told_to_stop:
            # The supervisor sent its SIGTERM before it could know of the container.
            (table := ProcessTable()).refresh()
            container.signal(signal.SIGTERM, [process.id for process in container.find(table)])
        end.wait()
        code = waiting.communicate()[0].strip() if waiting else b""
        return int(code) if code.isdigit() else 0

    def _died_for_ram(self, engine: Engine, began: float, found: dict[str, Any] | None) -> bool:
        """From the engine's events, since a container that was run with --rm can no longer be inspected."""
        # The engine may report the death a moment after it, unless the container was never seen at all.
        until = time.time() + (LATE_START_S if found and found["State"]["Pid"] else 0)
        filters = (f"--filter={each}" for each in (f"label={LABEL}={self._token}", "event=oom", "event=die"))
        line = '--format={{.Action}} {{index .Actor.Attributes "exitCode"}}'
        with engine.start("events", f"--since={began:.3f}", f"--until={until:.3f}", *filters, line) as events:
            assert events.stdout
            short = False
            for event in map(bytes.split, events.stdout):
                if event[0] == b"die":
                    events.kill()
                    return short and event[1:] != [b"0"]
                short = True
        return False
