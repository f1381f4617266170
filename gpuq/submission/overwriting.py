"""Keeps a job's log, which starts by emptying its file, off the job's own code and input."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from gpuq.errors import Refused
from gpuq.execution.code import CODE_SUFFIXES
from gpuq.models.request import ARRAY_PARAMETER, Command, Grid
from gpuq.submission.command import find_program
from gpuq.submission.order import Order
from gpuq.submission.sweeps import filled_in

_RECEIPT_BYTES = 4096


def check_logs(order: Order, command: Command, grid: Grid | None) -> None:
    for option, pattern in (("--output", command.output), ("--error", order.batch and order.batch.error)):
        if not pattern:
            continue
        if order.batch:
            pattern = re.sub("%[%a]", lambda match: "%" if match[0] == "%%" else f"{{{ARRAY_PARAMETER}}}", pattern)
        for path in filter(_holds_work, filled_in(pattern, grid)):
            is_code = os.path.realpath(path).endswith(CODE_SUFFIXES)
            if is_code or any(_is_same(path, os.path.join(command.folder, name)) for name in _names(order, grid)):
                what = "is code" if is_code else "the command names"
                raise Refused(f"{option} would write the log over {path}, which {what}: choose another file.")


def _holds_work(path: str) -> bool:
    """An earlier job's log does not, even where the command names it, as in `--log out.txt`."""
    if not os.path.isfile(path) or not (size := os.path.getsize(path)):
        return False
    with suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, size - _RECEIPT_BYTES))
        return not re.search(rb"(?m)^gpuq: job [0-9]+ ", file.read(_RECEIPT_BYTES))
    return True


def _names(order: Order, grid: Grid | None) -> Iterator[str]:
    """Whatever could be a path, also after an equals sign or in a line for a shell."""
    yield find_program(order.argv[0], order.environment.get("PATH"), order.here) or ""
    for written in set(chain.from_iterable(order.commands or [order.argv])):
        for word in filled_in(written, grid):
            yield from {word, word.partition("=")[2], *re.split(r"""[\s"';|&<>()=,]+""", word)}


def _is_same(path: str, other: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(path, other)
    return False
