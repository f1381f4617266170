"""One reading by the sampler's child, which works while `gpuq doctor` loads and makes its other checks."""

import os
import select
import subprocess
from contextlib import suppress

from pydantic import TypeAdapter

from gpuq.host.reading import OPENING_TIMEOUTS, SAMPLER_COMMAND, SILENT, Reading


class PendingReading:
    def __init__(self) -> None:
        # In a session of its own, so that Ctrl-C draws no traceback from it.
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
        pipe, said = self._child.stdout.fileno(), b""
        while select.select([pipe], [], [], timeout_s if said else OPENING_TIMEOUTS * timeout_s)[0]:
            said += (more := os.read(pipe, 65536))
            if said.strip() and said.endswith(b"\n"):
                return TypeAdapter(Reading).validate_json(said)
            if not more:
                break
        return SILENT
