"""Sends one notification with apprise, in a process of the user's own.

Usage: python -m gpuq.execution.notifier TITLE BODY
"""

import subprocess
import sys
from collections.abc import Mapping

from gpuq.errors import Refused

TIMEOUT_S = 60


def command_for(title: str, body: str) -> tuple[str, ...]:
    # -I, since the user's PYTHONPATH is for their Python and not for gpuq's.
    return sys.executable, "-I", "-m", "gpuq.execution.notifier", title, body


def _apprise(*arguments: str, environment: Mapping[str, str] | None = None) -> bool:
    """Its own command, so that settings are found exactly as `apprise -b test` finds them."""
    argv = [sys.executable, "-I", "-c", "from apprise.cli import main; main()", "--storage-mode=memory", *arguments]
    try:
        # Its messages can quote an address with its token, and a log may be readable by others.
        done = subprocess.run(argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return False
    return not done.returncode


def check_settings(environment: Mapping[str, str]) -> None:
    if not _apprise("--dry-run", "--body=test", environment=environment):
        raise Refused(
            "--notify has nowhere to send to: write an apprise address, such as ntfy://TOPIC, "
            "in ~/.config/apprise.conf or in APPRISE_URLS."
        )


if __name__ == "__main__" and not _apprise(f"--title={sys.argv[1]}", f"--body={sys.argv[2]}"):
    print("gpuq: the notification could not be sent: check the address in your apprise settings")
