"""Sends one notification with apprise, in a process that runs as the job's owner.

Usage: python -m gpuq.execution.notifier TITLE BODY [--exit-code]
"""

import subprocess
import sys
from collections.abc import Mapping

from gpuq.errors import Refused
from gpuq.extras import install_advice
from gpuq.home import Home

TIMEOUT_S = 60
WITH_EXIT_CODE = "--exit-code"


def command_for(title: str, body: str) -> tuple[str, ...]:
    # -I, since the user's PYTHONPATH is for their Python and not for gpuq's.
    return sys.executable, "-I", "-m", "gpuq.execution.notifier", title, body


def check_settings(environment: Mapping[str, str]) -> None:
    """Refuses --notify at submit if it is already clear that nothing could be sent."""
    if advice := install_advice("notify", "--notify"):
        if Home.find().is_lab:
            return  # the lab's Python does the sending, and may have apprise though this one does not
        raise Refused(advice)
    if not _apprise("--dry-run", "--body=test", environment=environment):
        raise Refused(
            "--notify has nowhere to send to: write an apprise address, such as ntfy://TOPIC, "
            "in ~/.config/apprise.conf or in APPRISE_URLS."
        )


def _apprise(*arguments: str, environment: Mapping[str, str] | None = None) -> bool:
    """Runs apprise's own command, so that settings are found exactly as `apprise -b test` finds them."""
    argv = [sys.executable, "-I", "-c", "from apprise.cli import main; main()", "--storage-mode=memory", *arguments]
    try:
        # The output is dropped: it can quote an address with its token, and others may be able to read the log.
        done = subprocess.run(argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return False
    return not done.returncode


if __name__ == "__main__" and not _apprise(f"--title={sys.argv[1]}", f"--body={sys.argv[2]}"):
    remedy = install_advice("notify", "--notify") or "check the address in your apprise settings"
    print(f"gpuq: the notification could not be sent: {remedy}")
    # Only if asked, since a process of a job that fails in the background fails the job.
    sys.exit(WITH_EXIT_CODE in sys.argv[3:])
