"""Puts gpuq's shim in front of each container engine on a job's PATH."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from itertools import islice

from gpuq.containers.shims import ENGINES, SHIMS, engine_variable, find_engine
from gpuq.execution.code import MAX_LOOKUPS, named_files, read_small
from gpuq.models.job import Job
from gpuq.models.request import Command

# A login shell, or a PATH that has the system's folders first or leaves out the old one.
_RESETS_PATH = re.compile(
    rb"\bbash +(-\w*l|--login)|/etc/(profile|environment)|"
    rb"\bPATH=(?!\S{0,512}\$\{?PATH)|\bPATH=[^\s$]{0,512}(/usr|/snap)(/local)?/bin\b"
)


def shim_variables(job: Job, environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to the job's environment. This reads the user's files, so call it with their rights."""
    found = {name: path for name in ENGINES if (path := find_engine(name, environment))}
    if not found:
        return {}
    variables = {engine_variable(name): path for name, path in found.items()}
    variables["PATH"] = os.pathsep.join([*(f"{SHIMS}/{name}" for name in found), environment.get("PATH", os.defpath)])
    variables["GPUQ_JOB_PYTHON"] = sys.executable
    if job.resources.ram_mib:
        variables["GPUQ_JOB_RAM_MIB"] = str(job.resources.ram_mib)
    if not job.holder:
        variables["GPUQ_JOB_WORKER"] = str(os.getpid())
    # Bash keeps exported functions. They are not always used, since after `docker run ... &`, $! is then a subshell.
    if _may_reset_path(job.command):
        for name in found:
            if (function := f"BASH_FUNC_{name}%%") not in environment:
                variables[function] = f'() {{  {shlex.quote(f"{SHIMS}/{name}/{name}")} "$@"\n}}'
    return variables


def _may_reset_path(command: Command) -> bool:
    named = (os.path.join(command.folder, name) for name in islice(named_files(command.argv), MAX_LOOKUPS))
    paths = {*named, *(file.path for file in command.watched), *([command.script.path] if command.script else [])}
    scripts = (read_small(path) or b"" for path in paths if not path.endswith(".py"))
    return any(map(_RESETS_PATH.search, (" ".join(command.argv).encode(errors="replace"), *scripts)))
