"""Passes a client's request to the host that can answer it.

It uses publish and subscribe, which stores nothing, so a host that was cut off never acts on an old request.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from redis import RedisError

from gpuq.cluster.membership import UNREACHABLE_AFTER_S, Link
from gpuq.cluster.messages import Question, Response, if_readable
from gpuq.cluster.store import QUESTIONS, RESPONSES, WAKE_UP
from gpuq.daemon.caller import Caller
from gpuq.errors import Refused, Unavailable
from gpuq.models.base import Record

ANSWER_S = 8
RETRY_S = 0.5


log = logging.getLogger(__name__)


class Relay:
    def __init__(self, link: Link) -> None:
        self._link, self._redis, self._name, self._roster = link, link.store.redis, link.name, link.roster
        self._awaited: dict[str, asyncio.Future[Response]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def ask_all[Reply: Record](
        self, caller: Caller, request: Record, reply: type[Reply], timeout_s: float = ANSWER_S
    ) -> dict[str, list[Reply]]:
        """Hosts that give no answer are left out."""
        answers = {}

        async def ask(host: str) -> None:
            with suppress(Refused, Unavailable):
                answers[host] = await self.ask(host, caller, request, reply, timeout_s)

        await asyncio.gather(*map(ask, self._roster.heartbeats))
        return dict(sorted(answers.items()))

    async def ask[Reply: Record](
        self, host: str, caller: Caller, request: Record, reply: type[Reply], timeout_s: float = ANSWER_S
    ) -> list[Reply]:
        with suppress(RedisError, OSError):  # if Redis is away, publishing fails below with a better message
            if host in self._roster.retired and await self._link.store.is_retired(host):
                raise Refused(f"That was on {host}, which is retired, and its records went with it: submit it again.")
        if host in self._roster.unreadable:
            raise Unavailable(f"That is on {host}, which runs another version of gpuq: ask there.")
        question = Question(
            token=secrets.token_hex(8),
            sender=self._name,
            account=caller.account,
            is_admin=caller.is_admin,
            label=type(request).__name__,
            # A host refuses a field that it does not know, so a newer one is sent only when it is used.
            body=request.encode(defaults=False).decode(),
        )
        answered = self._awaited[question.token] = asyncio.get_running_loop().create_future()
        try:
            silence = self._roster.silence(host) if host in self._roster.heartbeats else None
            if silence or not await self._redis.publish(QUESTIONS + host, question.encode()):
                state = silence or "unreachable"
                raise Unavailable(f"Jobs on {host}, which is {state}, cannot be seen or changed: try again later.")
            response = await asyncio.wait_for(answered, timeout_s)
        except RedisError, OSError:
            raise Unavailable(f"{host} did not answer, and may or may not have done it: check later.") from None
        finally:
            del self._awaited[question.token]
        if response.refusal:
            raise Refused(response.refusal)
        if response.failure:
            raise Unavailable(f"On {host}: {response.failure}")
        return [reply.decode(part) for part in response.parts]

    async def listen(self, answer: Callable[[Question], AsyncIterator[Record]]) -> None:
        while True:
            with suppress(RedisError, OSError):
                async with self._redis.pubsub() as channels:
                    await channels.subscribe(WAKE_UP, QUESTIONS + self._name, RESPONSES + self._name)
                    # This host's own heartbeat publishes here every second, so silence means a dead connection.
                    while message := await channels.get_message(timeout=UNREACHABLE_AFTER_S):
                        if message["type"] == "message" and message["data"]:
                            self._receive(message["channel"].decode(), message["data"], answer)
            await asyncio.sleep(RETRY_S)

    def _receive(self, channel: str, data: bytes, answer: Callable[[Question], AsyncIterator[Record]]) -> None:
        if channel == WAKE_UP:
            self._link.sync_due.set()
        elif channel.startswith(QUESTIONS):
            if question := if_readable(Question, data):
                task = asyncio.create_task(self._respond(question, answer))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)
        elif (response := if_readable(Response, data)) and (waiter := self._awaited.get(response.token)):
            with suppress(asyncio.InvalidStateError):  # it has just timed out
                waiter.set_result(response)

    async def _respond(self, question: Question, answer: Callable[[Question], AsyncIterator[Record]]) -> None:
        response = Response(token=question.token)
        try:
            response = response.but(parts=tuple([part.encode().decode() async for part in answer(question)]))
        except Refused as error:
            response = response.but(refusal=str(error))
        except Unavailable as error:
            response = response.but(failure=str(error))
        except Exception:
            log.exception("A request of %s failed.", question.sender)
            response = response.but(failure="the daemon met an error: see its log there.")
        with suppress(RedisError, OSError):
            await self._redis.publish(RESPONSES + question.sender, response.encode())
