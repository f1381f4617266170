"""Turns a script's directives into a submit. Flags override #GPUQ lines, which override #SBATCH lines."""

import os
import re
from typing import Any

from pydantic import ValidationError

from gpuq.errors import Refused
from gpuq.models.base import first_problem
from gpuq.slurm.directives import Directive, read_header
from gpuq.slurm.options import GPUQ
from gpuq.slurm.values import parse_count
from gpuq.submission.order import Order, Script
from gpuq.submission.resources import amendment, parse_occasions
from gpuq.submission.sbatch import follow_sbatch

MAX_BYTES = 1024 * 1024
_LEAST = {"gpus": 0, "priority": -1000, "retries": 0, "max-running": 1}


def follow_directives(order: Order) -> None:
    """For an order whose program is a script with directives."""
    path = order.argv[0]
    text = read_script(path, order.here)
    header = read_header(text, path)
    order.remarks += header.warnings
    # --notify-on narrows --notify, wherever it stands.
    for directive in sorted(header.gpuq.values(), key=lambda directive: directive.name == "notify"):
        _follow_gpuq(order, directive)
    if not header.for_slurm:
        return  # It runs in place like any program, and so finds the files beside it.
    follow_sbatch(order, header.sbatch, text)
    interpreter = header.interpreter or ("bash",)
    order.script = Script(len(interpreter), text)
    in_job = os.path.normpath(os.path.join(order.here, path)) if order.folder else path
    order.argv = (*interpreter, in_job, *order.argv[1:])
    order.asked = order.asked.but(name=order.asked.name or os.path.basename(path)[:100])


def read_script(name: str, folder: str) -> str:
    """With Unix line ends and no byte order mark, however it was saved."""
    path = os.path.join(folder, name)
    if os.path.getsize(path) > MAX_BYTES:
        raise Refused(f"{name} is over the limit of 1M for a script: move its data to a file of its own.")
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        text = file.read()
    if "\0" in text:
        raise Refused(f"{name} is not plain text: save it as UTF-8.")
    # Where there are line feeds, a lone carriage return is the script's own data.
    return re.sub("\r+\n" if "\n" in text else "\r", "\n", text)


def _follow_gpuq(order: Order, directive: Directive) -> None:
    name = directive.name
    with directive.blamed() as text:
        if text and name in GPUQ.flags:
            raise Refused(f"--{name} takes no value: take ={text} out.")
        if name == "snapshot":
            order.snapshot = True
        elif name in ("notify", "notify-on"):
            order.notify = order.notify or parse_occasions(True, text if name == "notify-on" else None)
        else:
            value: Any = parse_count(text, name, _LEAST[name]) if name in _LEAST else text
            try:
                stated = amendment(**{name.replace("-", "_"): value})
            except ValidationError as error:
                raise Refused(first_problem(error)) from None
            order.fall_back_on(name, directive.place, **stated.model_dump(exclude_none=True))
