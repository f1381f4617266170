"""Reads the driver through a child process, and replaces the child when it hangs or the driver is upgraded."""

import asyncio
from contextlib import suppress

from pydantic import TypeAdapter

from gpuq.host.processes import kill_child
from gpuq.host.reading import BROKEN, OPENING_TIMEOUTS, SAMPLER_COMMAND, SILENT, Reading

_READING = TypeAdapter(Reading)
_LONGEST_LINE = 16 * 1024 * 1024

Child = asyncio.subprocess.Process


class Sampler:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._stuck: list[Child] = []
        # The failure that a new process gets from the driver. An older child can still read it after an upgrade.
        self._failure: Reading | None = None

    @property
    def troubled(self) -> bool:
        return self._failure is not None

    async def read(self, timeout_s: float, *, afresh: bool = False) -> Reading:
        if self._child and not afresh:
            reading = await self._ask(self._child, timeout_s, first_s=timeout_s)
            if reading and self._failure:
                return Reading(gpus=reading.gpus, problem=self._failure.problem)
            if reading and not reading.replaced:
                return reading
            if not reading:
                self.release()
        return await self._read_afresh(timeout_s)

    async def _read_afresh(self, timeout_s: float) -> Reading:
        self._stuck = [child for child in self._stuck if child.returncode is None]
        # A process asleep inside the driver outlasts SIGKILL; more of them would only pile up.
        if len(self._stuck) > 2:
            return SILENT
        child = await asyncio.create_subprocess_exec(
            *SAMPLER_COMMAND,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_LONGEST_LINE,
        )
        try:
            reading = await self._ask(child, timeout_s, first_s=OPENING_TIMEOUTS * timeout_s)
            if not reading:
                with suppress(TimeoutError):
                    await asyncio.wait_for(child.wait(), 1 if child.stdout and child.stdout.at_eof() else 0)
                reading = BROKEN if child.returncode == 1 else SILENT
        except asyncio.CancelledError:
            self._kill(child)
            raise
        if reading.problem:
            self._kill(child)
            self._failure = reading
        else:
            self.release()
            self._child, self._failure = child, None
        return reading

    async def _ask(self, child: Child, timeout_s: float, first_s: float) -> Reading | None:
        """Waits `first_s` for the child's first line, and `timeout_s` for each after it."""
        assert child.stdin and child.stdout
        child.stdin.write(b"\n")
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(first_s) as timeout:
                while (line := await child.stdout.readline()) == b"\n":
                    timeout.reschedule(asyncio.get_running_loop().time() + timeout_s)
                if line.endswith(b"\n"):
                    return _READING.validate_json(line)
                child.stdin.close()
                await child.stdin.wait_closed()  # or asyncio logs the broken pipe of a dead child as a fault
        return None

    def release(self) -> None:
        """Lets go of the driver, which cannot be reloaded while anything has it open."""
        if self._child:
            self._kill(self._child)
            self._child = None

    async def close(self) -> None:
        self.release()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(child.wait() for child in self._stuck)), 1)

    def _kill(self, child: Child) -> None:
        kill_child(child)
        self._stuck.append(child)
