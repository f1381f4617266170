"""The checks of `gpuq doctor`. Without --gpu, they need no daemon, start none and change nothing."""

import grp
import os
import pwd
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpuq.admin.control import check_code, manager_of
from gpuq.admin.driver_reading import PendingReading
from gpuq.admin.findings import Checkup, Finding, Level, from_error, ok, problem, warning
from gpuq.caps import preload
from gpuq.client.connection import Client, NotRunning
from gpuq.config import read_settings
from gpuq.errors import GpuqError, Unavailable
from gpuq.execution.cgroup import ROOT as CGROUPS
from gpuq.home import Home
from gpuq.host.accounts import user_name
from gpuq.host.cuda_probe import REMEDY, probe
from gpuq.host.reading import Reading
from gpuq.host.systemd import DAEMON_UNIT, REDIS_UNIT, Manager, call, lingers, systemd_runs
from gpuq.models.settings import Settings
from gpuq.models.views import Status
from gpuq.protocol import Look
from gpuq.store.program import find_server
from gpuq.text import count, name_gpus
from gpuq.units import MIB, format_size
lazy from gpuq.admin.container_checkup import examine_containers
lazy from gpuq.admin.gpu_checkup import bug_report, examine_gpus, find_python

ANSWER_TIMEOUT_S = 10
OLDEST_REDIS = 6
# Doctor warns when free space is under this multiple of the amount at which submits are refused.
LOW_DISK_FACTOR = 16


def examine(home: Home, pending_reading: PendingReading, gpu: bool = False, python: str | None = None) -> Checkup:
    settings, configuration = _check_config(home)
    daemon_pid, daemon = _check_daemon(home)
    others = (
        configuration,
        *_check_names(home, settings),
        *daemon,
        *_check_redis(home, daemon_pid),
        _check_disk(home, settings),
        *_check_workers(home, daemon_pid),
        _check_logout(home.is_lab, daemon_pid),
        *_check_earlier_queue(home),
        *_check_preload(home),
    )
    timeout_s = settings.host.driver_timeout_s
    reading = pending_reading.reading(timeout_s)
    findings = (*check_driver(reading), *_check_cuda(reading, timeout_s), *others)
    report = None
    if gpu:
        trials = examine_gpus(home, find_python(python)) if reading.gpus else []
        trials += examine_containers(home) if reading.gpus else ()
        findings, report = (*findings, *trials), bug_report(reading, findings, trials)
    healthy = all(finding.level is not Level.PROBLEM for finding in findings)
    return Checkup(home=str(home.folder), healthy=healthy, findings=findings, bug_report=report)


def check_driver(reading: Reading) -> Iterator[Finding]:
    if reading.problem:
        remedy = (
            "Install or load the NVIDIA driver, until `nvidia-smi` lists the GPUs. Jobs with --gpus 0 run without."
            if reading.absent
            else "Look for NVRM lines in `sudo dmesg`; a reboot usually cures it, and waiting jobs are kept."
        )
        yield problem("driver", f"No GPU can be used: {reading.problem}.", remedy)
        return
    yield ok("driver", "The NVIDIA driver answers.")
    if usable := [gpu for gpu in reading.gpus if not gpu.problem]:
        names = ", ".join(dict.fromkeys(gpu.name or "unnamed" for gpu in usable))
        yield ok("gpus", f"{count(len(usable), 'GPU')} can be used: {names}.")
    for gpu in reading.gpus:
        if gpu.problem:
            remedy = f"See `nvidia-smi -q -i {gpu.index}` and `sudo dmesg`; gpuq uses it again once it recovers."
            yield problem("gpus", f"GPU {gpu.index} cannot be used: {gpu.problem}.", remedy)
        elif gpu.one_process:
            text = f"GPU {gpu.index} takes one process at a time, so jobs cannot share it."
            yield warning("gpus", text, f"Run `sudo nvidia-smi -i {gpu.index} -c DEFAULT`.")
    if off := [gpu.index for gpu in usable if gpu.persistent is False]:
        text = f"Persistence mode is off on {name_gpus(off)}, so the driver sets up an idle card anew for each job."
        yield warning("persistence", text, "Run `sudo nvidia-smi -pm 1`, and have nvidia-persistenced set it at boot.")
    elif usable:
        known = all(gpu.persistent for gpu in usable)
        yield ok("persistence", "Persistence mode is on." if known else "The driver reports no persistence mode.")


def _check_cuda(reading: Reading, timeout_s: float) -> Iterator[Finding]:
    uuids = [gpu.uuid for gpu in reading.gpus if gpu.uuid and not gpu.problem]
    if uuids and (cause := probe(",".join(uuids), timeout_s)):
        yield problem("cuda", f"{cause}, though the driver answers.", f"{REMEDY[0].upper()}{REMEDY[1:]}.")


def _check_preload(home: Home) -> Iterator[Finding]:
    if cause := preload.obstacle(home.folder):
        found = from_error("caps", GpuqError(cause))
        yield warning("caps", f"{found.text} A script that overwrites PYTHONPATH runs with no cap.", found.remedy or "")


def _check_config(home: Home) -> tuple[Settings, Finding]:
    try:
        settings = read_settings(home.config)
    except GpuqError as error:
        remedy = "Correct the file: a running daemon keeps its earlier settings, but a new one does not start."
        return Settings(), problem("config", str(error), remedy)
    found = os.path.exists(home.config)
    return settings, ok("config", f"{home.config} is valid." if found else f"There is no {home.config}: defaults hold.")


def _check_names(home: Home, settings: Settings) -> Iterator[Finding]:
    """An unknown name is only a warning: the account may be created later, or LDAP may be down."""
    rules, admins = settings.scheduling, settings.host.admin_group
    for key, kind, find, names in (
        ("scheduling.user_quotas", "user", pwd.getpwnam, [name for name in rules.user_quotas if name != "*"]),
        ("scheduling.group_quotas", "group", grp.getgrnam, list(rules.group_quotas)),
        ("host.admin_group", "group", grp.getgrnam, [admins] if admins else []),
    ):
        for name in names:
            try:
                find(name)
            except KeyError, ValueError:
                text = f"{key} names the {kind} {name!r}, which this machine does not know, so it applies to nobody."
                yield warning("config", text, f"Correct the name in {home.config}, or create the {kind}.")


def _check_daemon(home: Home) -> tuple[int | None, list[Finding]]:
    try:
        with Client(home) as client:
            client.socket.settimeout(ANSWER_TIMEOUT_S)
            status = client.call(Look(waiting=0, ended=0), Status)
    except NotRunning as error:
        idle = ok("socket", f"No daemon runs in {home.folder}; the next command starts one.")
        return None, [from_error("socket", error) if home.is_lab else idle]
    except GpuqError as error:
        return None, [from_error("socket", error)]
    answers = ok("socket", f"The daemon (pid {client.pid}) answers on {home.socket}.")
    remedy = f"`gpuq status` shows what waits, and {home.daemon_log} may say more."
    notices = [warning("daemon", notice, remedy) for notice in status.notices]
    return client.pid, [answers, *filter(None, [check_code(home)]), *notices]


def _check_redis(home: Home, daemon_pid: int | None) -> Iterator[Finding]:
    """A Redis that is up but stalled shows in the daemon's own notices."""
    try:
        if manager_of(home) is not Manager.SYSTEM:
            # The PATH of a lab's daemon is not the caller's.
            yield ok("redis", "The lab's daemon runs its own.") if home.is_lab and daemon_pid else _check_program()
        elif Manager.SYSTEM.is_active(REDIS_UNIT):
            yield ok("redis", f"{REDIS_UNIT} runs.")
        else:
            remedy = f"The daemon repairs and starts it; if it stays down, see {home.redis / 'redis.log'}."
            yield problem("redis", f"{REDIS_UNIT} is down.", remedy)
    except GpuqError as error:
        yield from_error("redis", error)
    for backup in sorted(home.redis.glob("damaged-*")) if os.access(home.redis, os.R_OK) else ():
        text = f"Redis's file was repaired, and {backup} holds it as it was."
        yield warning("redis", text, f"{home.daemon_log} says what was dropped; check the disk.")


def _check_program() -> Finding:
    program, install = find_server(), "Install Redis 6 or later, from your distribution or conda-forge."
    output = ""
    with suppress(OSError, subprocess.TimeoutExpired):
        output = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=ANSWER_TIMEOUT_S).stdout
    if not (version := re.search(r"v=((\d+)[\d.]*)", output)):
        return problem("redis", f"{program} does not run.", install)
    if int(version[2]) < OLDEST_REDIS:
        return problem("redis", f"{program} is version {version[1]}, which is too old.", install)
    return ok("redis", f"{program} is version {version[1]}.")


def _check_disk(home: Home, settings: Settings) -> Finding:
    folder = next(folder for folder in (home.folder, *home.folder.parents) if os.path.exists(folder))
    if not (home.is_lab or (os.path.isdir(folder) and os.access(folder, os.W_OK))):
        return problem("disk", f"You cannot write to {folder}.", "Set GPUQ_HOME to a folder of your own.")
    free_mib, least_mib = shutil.disk_usage(folder).free / MIB, settings.limits.free_disk_mib
    text, remedy = f"{format_size(free_mib)} is free in {folder}", "Free some space; running jobs carry on."
    if free_mib < least_mib:
        return problem("disk", f"Only {text}, so submits are refused.", remedy)
    if free_mib < LOW_DISK_FACTOR * least_mib:
        return warning("disk", f"Only {text}, and submits are refused below {format_size(least_mib)}.", remedy)
    return ok("disk", f"{text}.")


def _check_workers(home: Home, daemon_pid: int | None) -> Iterator[Finding]:
    if not (daemon_pid and (manager := manager_of(home))):
        return
    try:
        as_service, workers = manager.is_active(DAEMON_UNIT), manager.workers()
    except GpuqError as error:
        yield from_error("workers", error)
        return
    if not as_service:
        text = "The daemon was started outside its service, so jobs get no cgroup."
        yield warning("workers", text, "Run `gpuq daemon stop`, then `gpuq daemon start`; running jobs carry on.")
    elif not workers:
        remedy = f"Unless the daemon has only just started, `journalctl --{manager} -u gpuq -e` says why."
        yield problem("workers", "No worker has a scope of its own.", remedy)
    elif not (CGROUPS / "cgroup.controllers").exists():
        text = "Without cgroup v2, --ram is enforced by polling, which a fast allocation can outrun."
        yield warning("workers", text, "Boot with systemd.unified_cgroup_hierarchy=1.")
    else:
        yield ok("workers", f"{count(len(workers), 'worker')} in scopes of their own, with a cgroup for each job.")


def _check_logout(lab: bool, daemon_pid: int | None) -> Finding:
    """Checks what logind would do to the queue and its jobs when their owner logs out."""
    if not systemd_runs():
        return ok("logind", "systemd does not run this machine, so a logout ends nothing.")
    try:
        removes_ipc, kills = _logind_says("RemoveIPC"), _logind_says("KillUserProcesses")
    except Unavailable:
        return warning("logind", "logind does not say what a logout does.", "See `systemctl status systemd-logind`.")
    cgroup = ""
    with suppress(OSError):
        cgroup = Path(f"/proc/{daemon_pid or 'self'}/cgroup").read_text()
    return judge_logout(lab=lab, cgroup=cgroup, removes_ipc=removes_ipc, kills=kills, lingering=lingers())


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


def _logind_says(name: str) -> bool:
    logind = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
    return call("busctl", "get-property", *logind, name, timeout_s=ANSWER_TIMEOUT_S) == "b true"


def _check_earlier_queue(home: Home) -> Iterator[Finding]:
    personal = Home.personal()
    if home.is_lab and os.path.exists(personal.private):
        prefix = f"GPUQ_HOME={shlex.quote(str(personal.folder))}"
        yield warning(
            "personal",
            "You have a personal queue from before the lab's, and commands no longer go to it.",
            f"`{prefix} gpuq status` reaches it, like any command with that prefix. Once it is empty, run "
            f"`{prefix} gpuq daemon stop` and delete {personal.private}.",
        )
