"""`gpuq top`."""

import gc
import shutil
import sys

from typer import Exit

from gpuq.cli import options
from gpuq.errors import Refused
from gpuq.extras import require
from gpuq.home import Home
from gpuq.protocol import MAX_LISTED, Look


def top(user: options.User = None) -> None:
    """Watch the GPUs and the jobs, live. It works without a daemon too."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refused("gpuq top needs a terminal: use `ssh -t`, or `gpuq status` in a script.")
    require("top", "gpuq top")
    # Loading makes no garbage, and each collection would walk all that is loaded so far.
    gc.disable()
    from gpuq.ui.top.poller import Poller

    listed = min(MAX_LISTED, shutil.get_terminal_size().lines // 2)
    poller = Poller(Home.find(), Look(user=user, waiting=listed, ended=listed))
    poller.start()  # the daemon answers while textual loads
    from gpuq.ui.top.app import Top

    app = Top(poller)
    gc.freeze()
    gc.enable()
    app.run()
    poller.stop()
    raise Exit(app.return_code or 0)
