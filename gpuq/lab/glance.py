"""One reading by the sampler's child, which works while `gpuq doctor` loads and makes its other checks."""

import select
import subprocess
from contextlib import suppress

from pydantic import TypeAdapter

from gpuq.machine.reading import SAMPLER_COMMAND, SILENT, Reading


class Glance:
    def __init__(self) -> None:
        # In a session of its own, so that Ctrl-C draws no traceback from it.
        self._child = subprocess.Popen(
            SAMPLER_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self._child.stdin
        with suppress(BrokenPipeError), self._child.stdin as requests:
            requests.write(b"\n")

    def __enter__(self) -> "Glance":
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):  # a process asleep inside the driver outlasts SIGKILL
            self._child.wait(1)
        assert self._child.stdout
        self._child.stdout.close()

    def reading(self, timeout_s: float) -> Reading:
        adapter, line = TypeAdapter(Reading), b""
        assert self._child.stdout
        if select.select([self._child.stdout], [], [], timeout_s)[0]:
            line = self._child.stdout.readline()
        return adapter.validate_json(line) if line.endswith(b"\n") else SILENT
