"""Finds which systemd manages a daemon, if any, and whether it runs this code."""

from contextlib import suppress

from gpuq.admin.findings import Finding, warning
from gpuq.admin.units import SYSTEM_UNITS, user_unit
from gpuq.home import Home
from gpuq.host.systemd import DAEMON_UNIT, Manager, systemd_runs
from gpuq.store import code_stamp


def manager_of(home: Home) -> Manager | None:
    """Returns the systemd, the system's or the user's, that has a unit for this home."""
    if systemd_runs():
        for manager in Manager:
            with suppress(OSError, RuntimeError):  # RuntimeError: the account has no home folder
                unit = SYSTEM_UNITS / DAEMON_UNIT if manager is Manager.SYSTEM else user_unit()
                if f'gpuq.daemon "{home.folder}"' in unit.read_text():
                    return manager
    return None


def check_code(home: Home) -> Finding | None:
    """Warns if the running daemon was started from other code than this process."""
    if code_stamp.matches(home):
        return None
    # A unit names its own Python, which need not be this one.
    commands = {Manager.SYSTEM: "install", Manager.USER: "install --user", None: "daemon restart"}
    command = f"{'sudo ' * home.is_lab}gpuq {commands[manager_of(home)]}"
    text = "The daemon runs other code than this gpuq."
    return warning("code", text, f"If gpuq was upgraded, run `{command}`; running jobs carry on.")
