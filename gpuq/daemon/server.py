"""The Unix socket: frames in, frames out, and the limits that keep one user from slowing the others."""

import asyncio
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from gpuq.daemon.caller import Caller, account_of
from gpuq.daemon.cluster import Answerer
from gpuq.daemon.configuration import Configuration
from gpuq.errors import Refused, Unavailable
from gpuq.home import Home, short_path
from gpuq.host.processes import resource_limits
from gpuq.models.base import FORMAT, Record, first_problem
from gpuq.protocol import HEADER, OTHER_VERSION, Answer, Message, Wait, frame, peer_of
from gpuq.units import MIB, format_size

# A client gets this long to send a request that it has begun, and to take each part of an answer.
TRANSFER_S = 30
# Parsing blocks the daemon, so a user's next request waits in proportion to the size of their last.
BYTES_A_SECOND = 4 * MIB
CLOSING_S = 2

log = logging.getLogger(__name__)


@dataclass
class _User:
    connections: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    next_at: float = 0


class _Unreadable(Refused):
    """The end of this request cannot be found, so the connection must be closed."""


class Server:
    def __init__(
        self, home: Home, configuration: Configuration, kinds: Iterable[type[Record]], answer: Answerer
    ) -> None:
        self._home, self._configuration, self._answer_to = home, configuration, answer
        self._kinds = {kind.__name__: kind for kind in kinds}
        self._users: dict[int, _User] = defaultdict(_User)
        self._connections: dict[asyncio.Task[None], bool] = {}  # and whether each is owed a prompt answer

    async def open(self) -> None:
        home = self._home
        home.socket.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        with short_path(home.socket) as path:
            listener.bind(path)
        home.socket.chmod(0o666 if home.is_lab else 0o600)
        self._server = await asyncio.start_unix_server(self._converse, sock=listener, backlog=1024)

    async def close(self) -> None:
        self._home.socket.unlink(missing_ok=True)
        self._server.close()
        deadline = time.monotonic() + CLOSING_S
        while any(self._connections.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task, connection = asyncio.current_task(), writer.get_extra_info("socket")
        assert task
        pid, uid, gid = peer_of(connection)
        limits = resource_limits(pid)
        user = self._users[uid]
        user.connections += 1
        self._connections[task] = False
        try:
            self._admit(uid, user)
            while True:
                header = await reader.readexactly(HEADER.size)
                self._configuration.refresh()
                try:
                    request = await self._receive(header, reader, user)
                    # For each request, since a connection can outlast a name or an outage.
                    account = await account_of(connection, uid, gid)
                    caller = Caller(account, pid, self._configuration.settings.host.admin_group, limits=limits)
                    self._connections[task] = not isinstance(request, Wait)
                    async with aclosing(self._answer_to(caller, request)) as parts:
                        async for part in parts:
                            writer.write(frame(Answer.REPLY, part.encode()))
                            await _drain(writer)
                    writer.write(frame(Answer.DONE))
                except _Unreadable:
                    raise
                except (Refused, Unavailable) as error:
                    _write_error(writer, Answer.REFUSED if isinstance(error, Refused) else Answer.UNAVAILABLE, error)
                self._connections[task] = False
                await _drain(writer)
        except Refused as error:
            _write_error(writer, Answer.REFUSED, error)
        except asyncio.CancelledError:
            _write_error(writer, Answer.STOPPING, "The daemon was stopped: `gpuq daemon start` starts it again.")
        except asyncio.IncompleteReadError, ConnectionError, TimeoutError:
            pass
        except Exception:
            log.exception("A request failed.")
            _write_error(writer, Answer.UNAVAILABLE, f"The daemon met an error: see {self._home.daemon_log}.")
        finally:
            user.connections -= 1
            del self._connections[task]
            # Closing would wait for a client that never reads.
            writer.transport.abort()

    def _admit(self, uid: int, user: _User) -> None:
        if uid != os.getuid() and not self._home.is_lab:
            raise Refused("This is someone else's personal queue: use a GPUQ_HOME of your own.")
        if user.connections > (limit := self._configuration.settings.limits.connections):
            raise Refused(f"You have {limit} connections to gpuq open, which is the limit: end some commands first.")

    async def _receive(self, header: bytes, reader: asyncio.StreamReader, user: _User) -> Record:
        version, label_length, body_length = HEADER.unpack(header)
        limits = self._configuration.settings.limits
        if version != FORMAT:
            raise _Unreadable(OTHER_VERSION)
        if body_length > limits.request_mib * MIB:
            raise _Unreadable(f"The request is over the limit of {format_size(limits.request_mib)}: send it in parts.")
        # One at a time for each user, so that many connections get them no more of the daemon's time or memory.
        async with user.turn:
            if (early_s := user.next_at - time.monotonic()) > 0:
                await asyncio.sleep(early_s)
            user.next_at = time.monotonic() + max(1 / limits.requests_a_second, body_length / BYTES_A_SECOND)
            async with asyncio.timeout(TRANSFER_S):
                label = (await reader.readexactly(label_length)).decode(errors="replace")
                body = await reader.readexactly(body_length)
        if label not in self._kinds:
            raise Refused(f"The daemon knows no request {label!r}: restart it after an upgrade.")
        return decode_request(self._kinds[label], body)


def decode_request(kind: type[Record], body: bytes | str) -> Record:
    try:
        return kind.decode(body, strict=True)
    except ValidationError as error:
        raise Refused(first_problem(error)) from None
    except ValueError, RecursionError:
        raise Refused("The request is not JSON: send it with gpuq.") from None


async def _drain(writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)
    async with asyncio.timeout(TRANSFER_S):
        await writer.drain()


def _write_error(writer: asyncio.StreamWriter, kind: Answer, problem: object) -> None:
    option = problem.option if isinstance(problem, Refused) else None
    with suppress(ConnectionError):
        writer.write(frame(kind, Message(text=str(problem), option=option).encode()))
