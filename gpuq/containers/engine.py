"""Runs docker or podman. Whoever uses this must be running as the job's user."""

import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gpuq.models.base import Record

ANSWER_S = 20
# The variables by which a client finds its engine.
_SETTINGS = ("DOCKER_", "CONTAINER", "XDG_", "HOME", "PATH", "LD_LIBRARY_PATH")


class Engine(Record):
    argv: tuple[str, ...]  # the real program, and its options that go before a command
    environment: dict[str, str]

    @classmethod
    def as_called(cls, program: str, options: Sequence[str]) -> Engine:
        settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
        return cls(argv=(program, *options), environment=settings)

    @property
    def is_podman(self) -> bool:
        """On some machines, docker is a link to podman or a script that calls it."""
        with suppress(OSError), open(self.argv[0], "rb") as file:
            if (head := file.read(1024)).startswith(b"#!") and b"podman" in head:
                return True
        return "podman" in os.path.basename(os.path.realpath(self.argv[0]))

    def start(self, *words: str) -> subprocess.Popen[bytes]:
        null, argv = subprocess.DEVNULL, [*self.argv, *words]
        return subprocess.Popen(argv, env=self.environment, stdin=null, stdout=subprocess.PIPE, stderr=null)

    def ask(self, *words: str, timeout_s: float = ANSWER_S) -> str | None:
        """What it prints, or None if it fails."""
        with suppress(OSError, ValueError), self.start(*words) as process:
            try:
                output = process.communicate(timeout=timeout_s)[0]
                return None if process.returncode else os.fsdecode(output)
            except subprocess.TimeoutExpired:
                process.kill()
        return None

    def inspect(self, kind: str, name: str) -> dict[str, Any] | None:
        """`kind` is image or container."""
        with suppress(ValueError, LookupError):
            return dict(json.loads(self.ask(kind, "inspect", name) or "")[0])
        return None
