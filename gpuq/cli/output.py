"""Plain output. Tables are in gpuq.ui.terminal, because they need rich, which is slow to import."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gpuq.models.base import Record
from gpuq.text import printable


def say(text: str) -> None:
    print(printable(text))


def remark(text: str) -> None:
    """Prints to stderr, so that a pipe does not get it."""
    print(printable(text), file=sys.stderr)


@contextmanager
def leaving_it_running(any_id: int) -> Iterator[None]:
    """On Ctrl-C, says that the job still runs, since people expect that key to stop it."""
    try:
        yield
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            print(f"\ngpuq: that stopped only the watching: `gpuq cancel {any_id}` stops the work.", file=sys.stderr)
        raise


def print_json(record: Record, **added: object) -> None:
    print(json.dumps(record.model_dump() | added, check_circular=False))
