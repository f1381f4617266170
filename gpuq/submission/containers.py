"""Warns at submit of the ways to start a container that gpuq cannot make part of the job."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpuq.containers.command_line import CommandLine
from gpuq.containers.gpu_request import asks_for_gpus
from gpuq.host.systemd import lingers, systemd_runs

# A command that calls an engine, from `sudo` if that comes before it, to the end of its arguments.
_CALL = re.compile(
    r"""(?P<sudo>(?<![\w-])sudo[ \t]+(?:-\S+[ \t]+){0,8})?(?<![^\s;&|(`"'])(?P<folder>/[\w./-]{0,200}/)?"""
    r"(?P<engine>docker|podman)(?P<compose>-compose)?[ \t]+(?P<rest>[^;&|\n]{1,4000})"
)
# These libraries talk to the engine's socket, and so pass the shim by.
_IMPORT = re.compile(r"\b(?:import (?:[\w.]{1,80}, ?){0,20}|from )(?:aio)?(docker|podman)\b")
_LIBRARY_CALL = re.compile(r"\.(?:containers\.(?:run|create)|create_container|exec_run)\(")
_STARTING = ("run", "create", "start", "exec", "up")
_OUTSIDE = "gets none of the job's limits, and outlives a cancel"


def container_warnings(texts: Iterable[str], wants_gpus: bool) -> Iterator[str]:
    """`texts` are the command and its shell scripts. At most one warning of each kind."""
    text = _without_comments("\n".join(texts)).replace("\\\r\n", " ").replace("\\\n", " ")
    calls = [(call, CommandLine.parse(_words(call["rest"]))) for call in _CALL.finditer(text)]
    runs = [line for call, line in calls if line.verb in ("run", "create") and not call["compose"]]
    warnings = {}
    for call, line in calls:
        engine = call["engine"]
        composes = bool(call["compose"]) or line.verb == "compose"
        verb = next((word for word in _words(call["rest"]) if word in _STARTING), None) if composes else line.verb
        if verb not in _STARTING:
            continue
        if call["sudo"]:
            way_out = f"leave out sudo, which takes a place in the docker group or a rootless {engine.title()}"
            warnings["sudo"] = f"What `sudo {engine}` starts {_OUTSIDE}: {way_out}."
        elif call["folder"]:
            warnings["path"] = f"What {call['folder']}{engine} starts {_OUTSIDE}: write plain `{engine}`."
        elif composes and not (engine == "docker" and not call["compose"] and verb == "run"):
            way_out = "use `docker compose run --rm SERVICE`" if engine == "docker" else "use `podman run`"
            name = f"{engine}{call['compose'] or ' compose'} {verb}"
            warnings["compose"] = f"What `{name}` starts {_OUTSIDE}: {way_out}."
        elif line.verb in ("exec", "start") and not runs:
            what = f"What `{engine} {line.verb}` starts in a container from outside the job"
            warnings["exec"] = f"{what} {_OUTSIDE}: use `{engine} run` with the container's image."
        elif engine == "podman" and os.getuid() and systemd_runs() and not lingers():
            warnings["logout"] = "Podman's containers stop when you log out: run `loginctl enable-linger` once."
    # An option in a shell variable cannot be seen from here.
    if wants_gpus and runs and not any(asks_for_gpus(line) or "$" in "".join(line.operands[:1]) for line in runs):
        warnings["gpus"] = "The container asks for no GPU: add --gpus all after `run`, and gpuq gives it the job's."
    yield from warnings.values()


def library_warnings(texts: Iterable[str]) -> Iterator[str]:
    """`texts` are the command and all of its scripts. At most one warning."""
    text = _without_comments("\n".join(texts))
    if (imported := _IMPORT.search(text)) and _LIBRARY_CALL.search(text):
        engine = imported[1]
        yield f"What {engine.title()}'s Python SDK starts {_OUTSIDE}: call `{engine} run` with subprocess."


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)^[ \t]*#.*", "", text)


def _words(text: str) -> list[str]:
    with suppress(ValueError):
        return shlex.split(text)
    return text.split()
