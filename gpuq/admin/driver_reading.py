"""Reads the driver once in a child process, while `gpuq doctor` imports its modules and makes its other checks."""

import os
import select
import subprocess
from contextlib import suppress

from pydantic import TypeAdapter

from gpuq.host.reading import BROKEN, OPENING_TIMEOUTS, SAMPLER_COMMAND, SILENT, Reading


class PendingReading:
    def __init__(self) -> None:
        # The child gets its own session, so that Ctrl-C does not make it print a traceback.
        self._child = subprocess.Popen(
            SAMPLER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._child.stdin
        with suppress(BrokenPipeError), self._child.stdin as requests:
            requests.write(b"\n")

    def __enter__(self) -> PendingReading:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):  # a process asleep inside the driver outlasts SIGKILL
            self._child.wait(1)
        assert self._child.stdout
        self._child.stdout.close()

    def reading(self, timeout_s: float) -> Reading:
        assert self._child.stdout
        pipe, output = self._child.stdout.fileno(), b""
        while select.select([pipe], [], [], timeout_s if output else OPENING_TIMEOUTS * timeout_s)[0]:
            output += (more := os.read(pipe, 65536))
            if output.strip() and output.endswith(b"\n"):
                return TypeAdapter(Reading).validate_json(output)
            if not more:
                with suppress(subprocess.TimeoutExpired):
                    return BROKEN if self._child.wait(1) == 1 else SILENT
                break
        return SILENT
