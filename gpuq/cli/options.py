"""Options that several commands share, so that each has one name and one meaning."""

import os
import pwd
import re
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Context, Option

from gpuq.cli.output import remark
from gpuq.errors import Refused
from gpuq.units import parse_id

_RESOURCES, MANY = "Resources", "Many jobs"


def _own_ids(ctx: Context) -> list[tuple[str, str]]:
    from gpuq.client.completion import own_ids

    return own_ids(ctx.info_name)


def _ids(metavar: str, help: str, **more: Any) -> Any:
    return Argument(metavar=metavar, help=help, autocompletion=_own_ids, **more)


def _gpu_count(text: str) -> int:
    if re.fullmatch(r"[0-9]+(,[0-9]+)+", word := text.strip()):
        raise Refused(f"--gpus is how many GPUs: write --gpus {word.count(',') + 1} --gpu-ids {word} for those.")
    if not re.fullmatch("[0-9]{1,9}", word):
        raise Refused(f"--gpus {text!r} is not a number of GPUs: write it like 2, or 0 for none.")
    return int(word)


def _user_name(text: str) -> str:
    name = text.strip()
    for spelling in (name, name.lower()):
        with suppress(KeyError, ValueError):
            return pwd.getpwnam(spelling).pw_name
    if "_GPUQ_COMPLETE" not in os.environ:  # the Tab key has the line parsed too
        remark(f"gpuq: this machine has no user {name!r}.")  # the history or another host still may
    return name


def needed_ids(help: str) -> Any:
    return Option(metavar="ID", help=help, autocompletion=_own_ids)


Mem = Annotated[
    str | None,
    Option(
        "--mem",
        metavar="SIZE",
        help="GPU memory on each GPU, such as 8G; auto, to learn it; or whole.",
        rich_help_panel=_RESOURCES,
    ),
]
CheckedMem = Annotated[
    str | None,
    Option("--mem", metavar="SIZE", help="GPU memory on each GPU; by default, all.", rich_help_panel=_RESOURCES),
]
Gpus = Annotated[
    int | None,
    Option("--gpus", parser=_gpu_count, metavar="N", help="How many GPUs; 0 for none.", rich_help_panel=_RESOURCES),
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
# A lab with one machine need not know of it.
Host = Annotated[str | None, Option("--host", hidden=True)]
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
    int | None,
    Option("--max-running", min=1, metavar="N", help="Run at most N of a sweep's jobs at once.", rich_help_panel=MANY),
]
User = Annotated[
    str | None,
    Option("--user", "-u", metavar="NAME", parser=_user_name, help="Only this person's."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
QuietId = Annotated[bool, Option("--quiet", "-q", help="Print only the id.")]
JobId = Annotated[int, _ids("ID", "A job or a sweep.", parser=parse_id)]
LatestId = Annotated[int | None, _ids("[ID]", "By default, your latest.", parser=parse_id)]
JobIds = Annotated[list[str], _ids("ID...", "Jobs or sweeps, such as 3 5 or 7-9.")]
OptionalIds = Annotated[list[str] | None, _ids("[ID]...", "Jobs or sweeps, such as 3 5 or 7-9.")]
