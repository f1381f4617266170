"""Talks to systemd, through its own programs."""

import os
import subprocess
from enum import StrEnum

from gpuq.errors import Unavailable
from gpuq.host.accounts import user_name

DAEMON_UNIT = "gpuq.service"
REDIS_UNIT = "gpuq-redis.service"
WORKER_UNITS = "gpuq-worker-*.scope"


def systemd_runs() -> bool:
    return os.path.isdir("/run/systemd/system")


def lingers() -> bool:
    """Whether this user's own systemd, and their folder in /run/user, outlast their logout."""
    return os.path.exists(f"/var/lib/systemd/linger/{user_name(os.getuid())}")


def call(*command: str, timeout_s: float | None = None) -> str:
    """Returns the program's output."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout_s)
    except OSError as error:
        raise Unavailable(f"{command[0]} cannot be run ({error.strerror}): it comes with systemd.") from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{command[0]} gets no answer from systemd: see `journalctl -e`.") from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0].removesuffix(".") or f"exit code {done.returncode}"
        raise Unavailable(f"`{' '.join(command[:4])}` failed ({cause}): see `journalctl -e`.")
    return done.stdout.strip()


class Manager(StrEnum):
    SYSTEM = "system"
    USER = "user"

    @classmethod
    def of_daemon(cls) -> Manager | None:
        """The systemd that runs this daemon, or this worker's daemon. Only gpuq's units set the variable."""
        name = os.environ.get("GPUQ_SYSTEMD")
        return cls(name) if name else None

    def systemctl(self, *arguments: str) -> str:
        return call("systemctl", f"--{self}", *arguments)

    def busctl(self, verb: str, *arguments: str) -> str:
        systemd = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
        return call("busctl", f"--{self}", verb, *systemd, *arguments)

    def is_on_bus(self) -> bool:
        """A request, unlike `busctl status`, waits for a systemd that joins the bus only at its first use."""
        try:
            return bool(self.busctl("get-property", "Version"))
        except Unavailable:
            return False

    def is_active(self, unit: str) -> bool:
        return self.systemctl("show", "--property=ActiveState", "--value", unit) in ("active", "activating")

    def workers(self) -> list[str]:
        listing = self.systemctl("list-units", "--plain", "--no-legend", "--state=active", WORKER_UNITS)
        return [line.split()[0] for line in listing.splitlines()]
