"""Options that several commands share, so that each has one name and one meaning."""

from typing import Annotated, Any

from typer import Argument, Context, Option

_RESOURCES, MANY = "Resources", "Many jobs"


def _own_ids(ctx: Context) -> list[tuple[str, str]]:
    from gpuq.client.completion import own_ids

    return own_ids(ctx.info_name)


def _ids(metavar: str, help: str) -> Any:
    return Argument(metavar=metavar, min=1, help=help, autocompletion=_own_ids)


def needed_ids(help: str) -> Any:
    return Option(metavar="ID", help=help, autocompletion=_own_ids)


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
    Option("--user", "-u", metavar="NAME", callback=lambda name: name and name.strip(), help="Only this person's."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
QuietId = Annotated[bool, Option("--quiet", "-q", help="Print only the id.")]
JobId = Annotated[int, _ids("ID", "A job or a sweep.")]
LatestId = Annotated[int | None, _ids("[ID]", "By default, your latest.")]
JobIds = Annotated[list[int], _ids("ID...", "Jobs or sweeps.")]
OptionalIds = Annotated[list[int] | None, _ids("[ID]...", "Jobs or sweeps.")]
