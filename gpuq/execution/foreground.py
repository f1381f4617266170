"""Runs a command in the caller's terminal and process group, where the keyboard's signals reach it unaided."""

import os
import resource
import shutil
import signal
from collections.abc import Mapping, Sequence

from gpuq.errors import Refused
from gpuq.host.processes import collect_orphans

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


def run_in_foreground(argv: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the exit code, negative after a signal."""
    awaited = _PASSED_ON | {signal.SIGCHLD, signal.SIGTSTP}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    collect_orphans(True)
    try:
        # Python ignores these two, and the command must not inherit that.
        restored = signal.SIGPIPE, signal.SIGXFSZ
        # The job's PATH is not this process's, which posix_spawnp would search.
        program = shutil.which(argv[0], path=environment.get("PATH")) or argv[0]
        child = os.posix_spawnp(program, list(argv), environment, setsigmask=mask, setsigdef=restored)
        suspending = False
        while (code := _reap(child)) is None:
            # At Ctrl-Z, the shell takes the terminal back as soon as this process stops. An editor or a debugger
            # must first have restored the terminal, so this process stops only after the command has.
            if suspending and os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG):
                _suspend()
                suspending = False
            received = signal.sigwaitinfo(awaited)
            suspending |= received.si_signo == signal.SIGTSTP
            # The terminal signals the whole group, but a hang-up goes to the session's leader alone.
            hung_up = received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
            if received.si_signo in _PASSED_ON and (received.si_code != _SI_KERNEL or hung_up):
                os.kill(child, received.si_signo)
        return code
    except OSError as error:
        raise Refused(f"{argv[0]} cannot be run ({error.strerror}): check the file.") from None
    finally:
        collect_orphans(False)
        while signal.sigtimedwait(awaited, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _suspend() -> None:
    signal.raise_signal(signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})


def _reap(child: int) -> int | None:
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def die_of_signal(number: int) -> None:
    """Ends this process as its command ended.

    A shell stops a loop at Ctrl-C only if the command itself died of it.
    """
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
