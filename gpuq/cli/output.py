"""Plain output. Tables are apart, since loading rich takes time."""

import json
import sys

from gpuq.records.base import Record
from gpuq.text import printable


def say(text: str) -> None:
    print(printable(text))


def remark(text: str) -> None:
    """Beside the output proper, so that a pipe does not get it."""
    print(printable(text), file=sys.stderr)


def print_json(record: Record, **instead: object) -> None:
    print(json.dumps(record.model_dump() | instead, check_circular=False))
