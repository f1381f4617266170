"""What is free now: by the daemon's word, which counts reservations, or else by the driver's."""

import os
import time
from contextlib import suppress

from gpuq.client.connection import Client, NotRunning
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.request import Resources
from gpuq.models.views import Fit
from gpuq.protocol import Check


def check_now(resources: Resources, home: Home) -> Fit:
    if resources.auto_mem or not resources.gpus:
        raise Refused("A check needs a size and at least one GPU: write it like `gpuq check --mem 8G`.")
    with suppress(NotRunning), Client(home) as client:
        return client.call(Check(resources=resources), Fit)

    from gpuq.config import read_settings
    from gpuq.host.accounts import user_name
    from gpuq.host.without_daemon import read_without_daemon
    from gpuq.scheduler.fit import fit

    snapshot, reading = read_without_daemon(read_settings(home.config))
    return fit(resources, user_name(os.getuid()), (), snapshot, time.time(), reading.problem)
