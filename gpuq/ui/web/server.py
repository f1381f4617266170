"""The dashboard's socket."""

import gc
import logging
import os
import socket
from collections.abc import Sequence

import waitress

from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.ui.web.pages import create_app


def serve(home: Home, address: str, port: int, extra_names: Sequence[str]) -> None:
    """Until interrupted."""
    address = address.strip().strip("[]")
    listener = _listen(address, port)
    app = create_app(home, {address, *extra_names, *_own_names()})
    # A burst of viewers waits its turn, which waitress would log a line at a time.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    gc.freeze()
    host = f"[{address}]" if ":" in address else address
    print(f"The dashboard is at http://{host}:{listener.getsockname()[1]}/ until Ctrl-C.", flush=True)
    waitress.serve(app, sockets=[listener], ident="gpuq", max_request_body_size=1024, connection_limit=500)


def _listen(address: str, port: int) -> socket.socket:
    try:
        family, _, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    except OSError, UnicodeError:
        raise Refused(f"--listen {address!r} is not an address: write it like 127.0.0.1, with --port apart.") from None
    try:
        return socket.create_server(place, family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Refused(
            f"Port {port} of {address} cannot be used ({cause}): choose another --port or --listen."
        ) from None


def _own_names() -> set[str]:
    name = socket.gethostname()
    return {"localhost", name, name.partition(".")[0]}
