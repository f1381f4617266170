"""Cleans up after a driver that was killed: `python -m gpuq.api.calls.guard FOLDER`."""

import shutil
import sys
import time
from contextlib import suppress
from itertools import batched
from pathlib import Path

from gpuq.api.calls.files import submitted_ids
from gpuq.client.connection import Client
from gpuq.client.naming import OPEN
from gpuq.client.search import ids_among
from gpuq.errors import GpuqError
from gpuq.home import Home
from gpuq.models.search import Criteria
from gpuq.protocol import Cancel, Message
from gpuq.units import MAX_IDS

# How long to wait for a daemon that is down.
PATIENCE_S = 3600
RETRY_S = 2


def main(home: Home, folder: Path) -> None:
    ids, deadline = submitted_ids(folder), time.monotonic() + PATIENCE_S
    while ids and home.folder.exists() and time.monotonic() < deadline:
        with suppress(GpuqError), Client(home) as client:
            left = ids_among(client, ids, Criteria(states=OPEN, whole_sweeps=True))
            for batch in batched(sorted(left), MAX_IDS, strict=False):
                client.call(Cancel(ids=batch), Message)
            break
        shutil.rmtree(folder, ignore_errors=True)  # a call that starts now ends at once
        time.sleep(RETRY_S)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Home.find(), Path(sys.argv[1]))
    sys.exit(1)  # a call's job can run this in place of the call, and has then not succeeded
