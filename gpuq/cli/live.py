"""`gpuq top` and `gpuq web`, which each need an extra."""

import gc
import shutil
import sys
from typing import Annotated

from typer import Exit, Option

from gpuq.cli import options
from gpuq.errors import Refused
from gpuq.extras import require
from gpuq.home import Home
from gpuq.protocol import MAX_LISTED, Look
lazy from gpuq.ui.top.app import Top
lazy from gpuq.ui.top.poller import Poller
lazy from gpuq.ui.web.server import serve


def top(user: options.User = None) -> None:
    """Watch the GPUs and the jobs, live. It works without a daemon too."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refused("gpuq top needs a terminal: use `ssh -t`, or `gpuq status` in a script.")
    require("top", "gpuq top")
    # Imports leave no garbage, and each collection would scan everything imported so far.
    gc.disable()
    listed = min(MAX_LISTED, shutil.get_terminal_size().lines // 2)
    poller = Poller(Home.find(), Look(user=user, waiting=listed, ended=listed))
    poller.start()  # first, so that the daemon answers while Textual is imported
    app = Top(poller)
    gc.freeze()
    gc.enable()
    app.run()
    poller.stop()
    raise Exit(app.return_code or 0)


def web(
    listen: Annotated[
        str, Option("--listen", metavar="ADDRESS", help="0.0.0.0 lets the whole network see it, with no login.")
    ] = "127.0.0.1",
    port: Annotated[int, Option("--port", min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8642,
    allow_host: Annotated[
        list[str] | None,
        Option("--allow-host", metavar="NAME", help="Another name that browsers reach it by; can be repeated."),
    ] = None,
) -> None:
    """Serve a read-only dashboard, and /metrics for Prometheus."""
    require("web", "gpuq web")
    serve(Home.find(), listen, port, allow_host or [])
