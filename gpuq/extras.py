"""Checks that the libraries of an optional feature are installed, and says how to install them if not."""

import os
import re
import shlex
import sys
lazy import shutil
lazy from importlib import metadata, util

from gpuq.errors import Refused

_DISTRIBUTION = "gpuq-scheduler"


def require(extra: str, feature: str) -> None:
    if advice := install_advice(extra, feature):
        raise Refused(advice)


def install_advice(extra: str, feature: str) -> str | None:
    """Returns a sentence with the command that installs what `feature` lacks, or None if it lacks nothing."""
    try:
        gpuq = metadata.distribution(_DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return None  # gpuq runs from a bare copy of its source, which does not list the extras
    needed = re.findall(rf"^(\S+)>=([\d.]+); extra == .{extra}.$", "\n".join(gpuq.requires or ()), re.MULTILINE)
    missing = [f"{name}>={oldest}" for name, oldest in needed if not _is_installed(name, oldest)]
    if not missing:
        return None
    # The command names the libraries, because gpuq is not on PyPI and so pip could not find gpuq[extra].
    installer = _installer(sudo=not os.access(str(gpuq.locate_file("")), os.W_OK))
    return f"{feature} needs gpuq's [{extra}] extra: run `{installer} {shlex.join(missing)}`."


def _is_installed(name: str, oldest: str) -> bool:
    try:
        return _numbers(metadata.version(name)) >= _numbers(oldest)
    except metadata.PackageNotFoundError:
        return False


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _installer(sudo: bool) -> str:
    """The command that installs into this Python. An environment made by uv has no pip."""
    prefix, python = "sudo " * sudo, shlex.quote(sys.executable)
    pip = f"{prefix}{python} -m pip install"
    if util.find_spec("pip"):
        return pip
    if uv := shutil.which("uv"):
        return f"{prefix}{shlex.quote(uv)} pip install --python {python}"
    return f"{prefix}{python} -m ensurepip && {pip}"
