"""`gpuq web`."""

from typing import Annotated

from typer import Option

from gpuq.extras import require
from gpuq.home import Home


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
    from gpuq.ui.web.server import serve

    serve(Home.find(), listen, port, allow_host or [])
