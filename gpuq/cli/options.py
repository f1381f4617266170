"""Options that several commands share, so that each has one name and one meaning."""

import os
import pwd
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Argument, Context, Option

from gpuq.cli.output import remark
from gpuq.client.naming import resolve_id, with_ids
from gpuq.client.naming import resolve_ids as resolve_ids
from gpuq.models.spec import MANY_JOBS, Use, options_for, parse_spec
from gpuq.models.spec import Option as JobOption
lazy from gpuq.client.connection import Client
lazy from gpuq.errors import GpuqError
lazy from gpuq.home import Home
lazy from gpuq.host.accounts import user_name
lazy from gpuq.models.states import State
lazy from gpuq.models.views import JobLine, Status, SweepView
lazy from gpuq.protocol import Look

COMPLETION_TIMEOUT_S = 1
MAX_SUGGESTED = 50
_APPLIES: dict[str | None, Callable[[State], bool]] = {
    **dict.fromkeys(("cancel", "edit"), lambda state: not state.ended),
    "hold": lambda state: state is State.QUEUED,
    "requeue": lambda state: state is State.RUNNING,
    "release": lambda state: state is State.HELD,
    "rerun": lambda state: state.ended,
}


def _own_ids(ctx: Context) -> list[tuple[str, str]]:
    """For the Tab key: the caller's jobs that the command can act on. It neither starts a daemon nor waits for one."""
    try:
        with Client(Home.find()) as client:
            client.socket.settimeout(COMPLETION_TIMEOUT_S)
            status = client.call(Look(waiting=MAX_SUGGESTED, ended=MAX_SUGGESTED, user=user_name(os.getuid())), Status)
    except GpuqError:
        return []
    subjects: list[JobLine | SweepView] = [*status.jobs, *status.sweeps]
    applies = _APPLIES.get(ctx.info_name, lambda _: True)
    newest_first = sorted(subjects, key=lambda subject: -subject.id)
    return [(str(subject.id), subject.state) for subject in newest_first if applies(subject.state)]


def _ids(metavar: str, help: str, **more: Any) -> Any:
    return Argument(metavar=metavar, help=help, autocompletion=_own_ids, **more)


def _one_id(text: str, viewing: bool = False) -> int:
    # Shell completion also runs this parser, and must not start a daemon.
    return 0 if "_GPUQ_COMPLETE" in os.environ else resolve_id(text, viewing=viewing)


def _id_to_view(text: str) -> int:
    return _one_id(text, viewing=True)


def _user_name(text: str) -> str:
    name = text.strip()
    for spelling in (name, name.lower()):
        with suppress(KeyError, ValueError):
            return pwd.getpwnam(spelling).pw_name
    if "_GPUQ_COMPLETE" not in os.environ:  # shell completion also runs this parser
        remark(f"gpuq: this machine has no user {name!r}.")  # the history or another host may know it
    return name


def job_options[Result](use: Use, **help_texts: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Gives a command the options that models/spec.py declares for it. It receives them parsed, as `spec`."""
    options = sorted(options_for(use).values(), key=lambda option: option.flag != "--mem")  # the most used goes first

    def decorate(command: Callable[..., Result]) -> Callable[..., Result]:
        def with_spec(**values: Any) -> Result:
            typed = {option.keyword: values.pop(option.keyword) for option in options}
            joined = {name: with_ids(value) for name, value in typed.items() if isinstance(value, list)}
            return command(spec=parse_spec(typed | joined), **values)

        added = {option: _parameter(option, help_texts.get(option.keyword, option.help)) for option in options}
        own = [each for each in signature(command).parameters.values() if each.name != "spec"]
        # --max-running is listed after the command's own options, which make the sweep that it limits.
        last = [added.pop(option) for option in options if option.panel == MANY_JOBS]
        parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in (*added.values(), *own, *last)]
        vars(with_spec)["__signature__"] = Signature(parameters)  # typer finds the options there
        with_spec.__doc__ = command.__doc__
        return with_spec

    return decorate


def _parameter(option: JobOption, help: str | None) -> Parameter:
    takes_ids = option.metavar == "ID"
    kind = list[str] if takes_ids else str if option.metavar else bool
    declaration = Option(
        option.flag,
        metavar=option.metavar,
        help=help,
        hidden=not help,
        rich_help_panel=option.panel,
        autocompletion=_own_ids if takes_ids else None,
    )
    return Parameter(
        option.keyword, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, declaration]
    )


User = Annotated[
    str | None,
    Option("--user", "-u", metavar="NAME", parser=_user_name, help="Only this person's."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
QuietId = Annotated[bool, Option("--quiet", "-q", help="Print only the id.")]
JobId = Annotated[int, _ids("ID", "A job or a sweep, by id or name.", parser=_one_id)]
LatestId = Annotated[int | None, _ids("[ID]", "An id or a name; by default, your latest.", parser=_id_to_view)]
JobIds = Annotated[list[str], _ids("ID...", "Jobs or sweeps, such as 3 5, 7-9 or a name.")]
OptionalIds = Annotated[list[str] | None, _ids("[ID]...", "Jobs or sweeps, such as 3 5, 7-9 or a name.")]
