"""What logind would do to a queue and its jobs when their owner logs out."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuq.admin.findings import Finding, ok, problem, warning
from gpuq.errors import Unavailable
from gpuq.host.accounts import user_name
from gpuq.host.systemd import call, systemd_runs

ANSWER_TIMEOUT_S = 10


def lingers() -> bool:
    return os.path.exists(f"/var/lib/systemd/linger/{user_name(os.getuid())}")


def check_logout(lab: bool, daemon_pid: int | None) -> Iterator[Finding]:
    if not systemd_runs():
        yield ok("logind", "systemd does not run this machine, so a logout ends nothing.")
        return
    try:
        removes_ipc, kills = _setting("RemoveIPC"), _setting("KillUserProcesses")
    except Unavailable:
        yield warning("logind", "logind does not say what a logout does.", "See `systemctl status systemd-logind`.")
        return
    yield judge_logout(
        lab=lab, cgroup=_cgroup_of(daemon_pid), removes_ipc=removes_ipc, kills=kills, lingering=lingers()
    )


def judge_logout(*, lab: bool, cgroup: str, removes_ipc: bool, kills: bool, lingering: bool) -> Finding:
    """`cgroup` is the daemon's, or the one that a daemon started from here would have."""
    linger = f"Run `loginctl enable-linger {user_name(os.getuid())}`, with sudo if it is refused."
    service = "Run `sudo gpuq install`." if lab else "Run `gpuq install --user`, and submit long jobs after that."
    if kills and "/session-" in cgroup:
        return problem("logind", "A logout kills the daemon and its jobs, as KillUserProcesses is on.", service)
    if "/user@" in cgroup and (lab or not lingering):
        text = "The last logout stops your own systemd, and with it the daemon and its jobs."
        return problem("logind", text, service if lab else linger)
    # logind counts a user as present for as long as a process of one of their sessions lives.
    if removes_ipc and (lab or not (lingering or "/session-" in cgroup)):
        text = "A user's last logout deletes their shared memory, which kills PyTorch's data loaders."
        for_lab = "Run `sudo gpuq install`, which sets RemoveIPC=no, and see that no other logind drop-in sets it."
        return warning("logind", text, for_lab if lab else linger)
    return ok("logind", "Logging out harms no job.")


def _setting(name: str) -> bool:
    logind = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
    return call("busctl", "get-property", *logind, name, timeout_s=ANSWER_TIMEOUT_S) == "b true"


def _cgroup_of(pid: int | None) -> str:
    with suppress(OSError):
        return Path(f"/proc/{pid or 'self'}/cgroup").read_text()
    return ""
