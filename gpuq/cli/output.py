"""Plain output. Tables are in gpuq.ui.terminal, because they need rich, which is slow to import."""

import json
import sys

from gpuq.models.base import Record
from gpuq.text import printable


def say(text: str) -> None:
    print(printable(text))


def remark(text: str) -> None:
    """Prints to stderr, so that a pipe does not get it."""
    print(printable(text), file=sys.stderr)


def print_json(record: Record, **added: object) -> None:
    print(json.dumps(record.model_dump() | added, check_circular=False))
