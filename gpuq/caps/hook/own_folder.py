"""Gives each job its own output folder, where a tool names the default one by the clock or a counter.

The jobs of a sweep start in the same second, so they would otherwise all pick the same name.
"""

import fcntl
import inspect
import json
import os
import zlib
from collections import Counter
from typing import Any

from .patching import after, before

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_loggers_made: "Counter[str]" = Counter()  # by this process, for each class and folder


def patch_hydra(module: Any) -> None:
    """Changes Hydra's own default as it is read, so the app's configuration and overrides still replace it."""

    def add_job(loaded: Any, repository: Any, config_path: str) -> None:
        if loaded.path == "pkg://hydra.conf" and config_path.startswith("hydra/output/default"):
            for section in loaded.config.run, loaded.config.sweep:
                # The node's text has ${now:...} unresolved.
                section.dir = str(section._get_node("dir")) + _suffix()

    after(module.ConfigRepository, "load_config", add_job)


def patch_summary_writer(module: Any) -> None:
    signature = inspect.signature(module.SummaryWriter.__init__)

    def add_job(*arguments: Any, **named: Any) -> Any:
        call = signature.bind(*arguments, **named)
        call.apply_defaults()
        call.arguments["comment"] += _suffix()  # it ends the default folder's name, and is ignored with a log_dir
        return call.args

    before(module.SummaryWriter, "__init__", add_job)


def patch_lightning(module: Any) -> None:
    """Lightning calls this method only for a logger that was given no version."""
    after(getattr(module, "CSVLogger", None) or module.TensorBoardLogger, "_get_next_version", _own_version)


def _suffix() -> str:
    return "-job" + os.environ["GPUQ_JOB_ID"]


def _own_version(version: int, logger: Any) -> int:
    """The first rank to ask makes the folder, and leaves a record from which the other ranks take its number."""
    root = os.path.expanduser(os.path.expandvars(os.path.join(logger._root_dir, logger.name)))
    if "://" in root:  # remote storage has no atomic way to make a folder
        return version
    # Every rank runs the same script, so one rank's nth logger of a kind matches the nth of each other rank.
    kind = f"{type(logger).__name__} {os.path.realpath(root)}"
    _loggers_made[kind] += 1
    name = f"version-{zlib.crc32(os.fsencode(kind))}-{_loggers_made[kind]}"
    rank = [os.environ.get(variable, "0") for variable in _RANK_VARIABLES]
    with open(os.path.join(os.environ["GPUQ_JOB_PEAKS"], name), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        record = json.loads(file.read() or "null")
        # A record that has this rank already, or whose maker has ended, is from another training in the same job.
        if not record or rank in record["ranks"] or not os.path.exists(f"/proc/{record['pid']}"):
            record = {"version": _make_folder(root, version), "pid": os.getpid(), "ranks": []}
        record["ranks"].append(rank)
        file.truncate(0)
        json.dump(record, file)
    return int(record["version"])


def _make_folder(root: str, version: int) -> int:
    """Returns the number of the first version from this one on that it could create. Only one job can create each."""
    os.makedirs(root, exist_ok=True)
    while True:
        try:
            os.mkdir(os.path.join(root, f"version_{version}"))
            return version
        except FileExistsError:
            version += 1
