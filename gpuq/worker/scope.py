"""Moves a worker out of the daemon's unit, which systemd empties at each restart, into a scope of its own."""

import os
import time
from pathlib import Path

from gpuq.config import read_settings
from gpuq.errors import Refused, Unavailable
from gpuq.execution.cgroup import divide, own_cgroup, scope_name
from gpuq.execution.launch import STOP_SIGNAL
from gpuq.home import Home
from gpuq.host.processes import ProcessId
from gpuq.host.systemd import DAEMON_UNIT, REDIS_UNIT, Manager

MOVE_TIMEOUT_S = 25
# The time that a worker gets to write the outcome, after the job's grace period.
WRITE_OUTCOME_S = 15
GRACE_IF_UNREADABLE_S = 600
# systemd stops units in reverse order, so at shutdown these are still up while a job writes its checkpoint.
_NEEDED_BY_JOBS = (
    REDIS_UNIT,
    "local-fs.target",
    "remote-fs.target",
    "network.target",
    "nss-user-lookup.target",
    "autofs.service",
    "nvidia-persistenced.service",
)


def move_to_own_scope(manager: Manager, home: Home) -> None:
    name = scope_name(ProcessId.own())
    properties = _properties(_grace_s(home))
    words = [str(word) for each in properties for word in each]
    manager.busctl("call", "StartTransientUnit", "ssa(sv)a(sa(sv))", name, "fail", str(len(properties)), *words, "0")
    # systemd answers when it has queued the move.
    deadline = time.monotonic() + MOVE_TIMEOUT_S
    while f"/{name}" not in Path("/proc/self/cgroup").read_text():
        if time.monotonic() > deadline:
            raise Unavailable(f"systemd did not start {name}: see `journalctl -e`.")
        time.sleep(0.002)
    if scope := own_cgroup():
        divide(scope)


def _grace_s(home: Home) -> float:
    try:
        return read_settings(home.config).jobs.grace_s
    except Refused:
        return GRACE_IF_UNREADABLE_S


def _properties(grace_s: float) -> list[tuple[str | int, ...]]:
    """Each is a name, a D-Bus type and a value, as busctl takes them."""
    own = own_cgroup()
    return [
        ("Description", "s", "gpuq worker"),
        ("PIDs", "au", 1, os.getpid()),
        ("Delegate", "b", "true"),
        ("CollectMode", "s", "inactive-or-failed"),
        ("KillSignal", "i", int(STOP_SIGNAL)),
        ("TimeoutStopUSec", "t", round((grace_s + WRITE_OUTCOME_S) * 1e6)),
        ("After", "as", len(_NEEDED_BY_JOBS), *_NEEDED_BY_JOBS),
        # A shutdown must stop the daemon first, or it would start new jobs in place of the stopped ones.
        ("Before", "as", 1, DAEMON_UNIT),
        *([("Slice", "s", own.parent.name)] if own and own.parent.suffix == ".slice" else []),
    ]
