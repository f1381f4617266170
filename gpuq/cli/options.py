"""Options that several commands share, so that each has one name and one meaning."""

import re
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from gpuq.errors import Refused
from gpuq.protocol import Amendment
from gpuq.units import parse_duration, parse_size

_RESOURCES = "Resources"

Mem = Annotated[
    str | None,
    Option(
        "--mem",
        metavar="SIZE",
        help="GPU memory on each GPU, such as 8G; or auto, to learn it; or whole, the default.",
        rich_help_panel=_RESOURCES,
    ),
]
Gpus = Annotated[
    int | None,
    Option("--gpus", min=0, metavar="N", help="How many GPUs; 1 by default.", rich_help_panel=_RESOURCES),
]
Time = Annotated[
    str | None,
    Option("--time", metavar="TIME", help="Time limit, such as 2h or 3d.", rich_help_panel=_RESOURCES),
]
Ram = Annotated[
    str | None,
    Option("--ram", metavar="SIZE", help="Host memory limit, such as 32G.", rich_help_panel=_RESOURCES),
]
GpuType = Annotated[
    str | None,
    Option("--gpu-type", metavar="TEXT", help="Only GPUs with this in their name.", rich_help_panel=_RESOURCES),
]
GpuIds = Annotated[
    str | None,
    Option("--gpu-ids", metavar="LIST", help="Choose among these GPUs, such as 0,2.", rich_help_panel=_RESOURCES),
]
Name = Annotated[str | None, Option("--name", metavar="TEXT", help="Shown to everyone; by default, the script's.")]
Priority = Annotated[
    int | None,
    Option("--priority", min=-1000, max=1000, metavar="N", help="Higher goes first, among your own jobs."),
]
Retries = Annotated[
    int | None,
    Option("--retries", min=0, max=100, metavar="N", help="Run it again up to N times if it fails."),
]
MaxRunning = Annotated[
    int | None, Option("--max-running", min=1, metavar="N", help="Run at most N of a sweep's jobs at once.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
QuietId = Annotated[bool, Option("--quiet", "-q", help="Print only the id.")]
JobId = Annotated[int, Argument(metavar="ID", min=1, help="A job or a sweep.")]
LatestId = Annotated[int | None, Argument(metavar="[ID]", min=1, help="By default, your latest.")]
JobIds = Annotated[list[int], Argument(metavar="ID...", min=1, help="Jobs or sweeps.")]
OptionalIds = Annotated[list[int] | None, Argument(metavar="[ID]...", min=1, help="Jobs or sweeps.")]


def parse_numbers(texts: Iterable[str], option: str) -> tuple[int, ...]:
    words = [word for text in texts for word in text.replace(",", " ").split() or [text]]
    if bad := [word for word in words if not re.fullmatch("[0-9]{1,15}", word)]:
        raise Refused(f"{option} {bad[0]!r} is not a number: write it like 2, or 2,3 for several.")
    return tuple(dict.fromkeys(map(int, words)))


def parse_mem(text: str) -> int | str:
    word = text.strip().lower()
    return word if word in ("auto", "whole") else parse_size(text)


def amendment(
    mem: str | None = None,
    gpus: int | None = None,
    time: str | None = None,
    ram: str | None = None,
    gpu_type: str | None = None,
    gpu_ids: str | None = None,
    **rest: object,
) -> Amendment:
    return Amendment.model_validate(
        {
            "mem": None if mem is None else parse_mem(mem),
            "gpus": gpus,
            "time_s": None if time is None else parse_duration(time),
            "ram_mib": None if ram is None else parse_size(ram, "--ram"),
            "gpu_type": gpu_type and gpu_type.strip(),
            "gpu_ids": None if gpu_ids is None else parse_numbers([gpu_ids], "--gpu-ids"),
            **rest,
        }
    )
