"""Starts a job's first process as its submitter. No shell comes between, and its environment goes only to the exec."""

import errno
import os
import resource
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn

from gpuq.errors import GpuqError
from gpuq.home import under_umask
from gpuq.models.job import Job
from gpuq.models.request import Account


def _must_switch(account: Account) -> bool:
    return os.getuid() == 0 or account.uid != os.getuid()


@contextmanager
def acting_as(account: Account, umask: int) -> Iterator[None]:
    """Files are opened with the user's rights alone: root may be squashed on NFS, or led by a symlink."""
    own_gid, own_groups, switching = os.getegid(), os.getgroups(), _must_switch(account)
    try:
        if switching:
            os.setgroups(account.groups)
            os.setegid(account.gid)
            os.seteuid(account.uid)
        with under_umask(umask):
            yield
    finally:
        if switching:
            os.seteuid(os.getuid())
            os.setegid(own_gid)
            os.setgroups(own_groups)


def become(account: Account) -> None:
    """Drops the worker's rights permanently. Any failure raises, and the job does not run."""
    if _must_switch(account):
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, account.uid, account.uid)


# systemd signals every process of a scope, in no set order. Jobs ignore this signal, so the worker always knows
# of a shutdown before its job ends, and the job's one SIGTERM is the worker's.
STOP_SIGNAL = signal.SIGURG
# When the machine runs out of RAM, the kernel picks a job and spares the queue.
OOM_SCORE = b"500"
_ERRORS = 3

Streams = tuple[int, int]  # the descriptors for stdout and stderr


# These come from the command itself, so they will not pass.
_LASTING = {errno.E2BIG, errno.EINVAL, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOEXEC}


class NotStarted(GpuqError):
    pass


class OutOfReach(NotStarted):
    """The cause may pass, as when a file server is away or a disk is full."""


def not_started(step: str, error: BaseException) -> NotStarted:
    kind = OutOfReach if isinstance(error, OSError) and error.errno not in _LASTING else NotStarted
    return kind(f"{step}: {getattr(error, 'strerror', None) or error}")


def launch(job: Job, environment: Mapping[str, str], streams: Streams, enter: Callable[[], None]) -> int:
    """Returns the pid. `enter` runs in the new process while it still has the worker's rights."""
    errors, report = os.pipe()
    with open(errors, "rb", buffering=0) as pipe:
        try:
            if not (pid := os.fork()):
                _become_job(job, environment, streams, enter, report)
        finally:
            os.close(report)
        problem = pipe.read()  # a successful exec closes the other end
    if problem:
        may_pass = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == os.EX_TEMPFAIL
        raise (OutOfReach if may_pass else NotStarted)(os.fsdecode(problem))
    return pid


def _become_job(
    job: Job, environment: Mapping[str, str], streams: Streams, enter: Callable[[], None], report: int
) -> NoReturn:
    command = job.command
    step, code = "it could not be set up", 127
    try:
        os.setsid()
        enter()
        with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
            score.write(OOM_SCORE)
        os.dup2(streams[0], 1)
        os.dup2(streams[1], 2)
        if report != _ERRORS:
            report = os.dup2(report, _ERRORS, inheritable=False)
        # Without close_range(), Python closes each number in turn, so the range ends at the last that is open.
        os.closerange(_ERRORS + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        with suppress(PermissionError):  # only root may become less nice
            os.setpriority(os.PRIO_PROCESS, 0, command.nice)
        step = f"it could not be run as {job.account.name}"
        become(job.account)
        os.umask(command.umask)
        step = f"its folder {command.folder} cannot be entered"
        os.chdir(command.folder)
        step = f"{command.argv[0]} cannot be run"
        # Python ignores these two, and the daemon has the rest from whichever shell first started it.
        for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(STOP_SIGNAL, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        _set_limits(command.limits)
        os.execvpe(command.argv[0], command.argv, environment)
    except BaseException as error:
        problem = not_started(step, error)
        code = os.EX_TEMPFAIL if isinstance(problem, OutOfReach) else code
        os.write(report, os.fsencode(str(problem)))
    finally:
        os._exit(code)


def _set_limits(limits: Mapping[int, tuple[int, int]]) -> None:
    """Each limit is capped at the worker's hard limit, which the process no longer has the right to raise."""
    for kind, wanted in limits.items():
        ceiling = resource.getrlimit(kind)[1]
        # A job stored under an older Python has -1 for no limit.
        soft, hard = (value if 0 <= value <= ceiling else ceiling for value in wanted)
        resource.setrlimit(kind, (soft, hard))
