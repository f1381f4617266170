"""Finds what is free now. It asks the daemon, which counts reservations, or the driver if no daemon runs."""

import os
import time
from contextlib import suppress

from gpuq.client.connection import Client, NotRunning
from gpuq.errors import Refused
from gpuq.home import Home
from gpuq.models.request import Resources
from gpuq.models.views import Fit
from gpuq.protocol import Check
lazy from gpuq.config import read_settings
lazy from gpuq.execution.attempt_files import AttemptFiles, Stage
lazy from gpuq.host.accounts import user_name
lazy from gpuq.host.without_daemon import read_without_daemon
lazy from gpuq.scheduler.fit import fit


def jobs_may_run(home: Home) -> bool:
    """Jobs outlive the daemon, and so do their reservations. In a lab, only root can tell that there are none."""
    try:
        return any(claim.stage is not Stage.ENDED for claim in AttemptFiles(home.attempts).claims().values())
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def check_now(resources: Resources, home: Home) -> Fit:
    if resources.auto_mem or not resources.gpus:
        raise Refused("A check needs a size and at least one GPU: write it like `gpuq check --mem 8G`.")
    with suppress(NotRunning), Client(home) as client:
        return client.call(Check(resources=resources), Fit)

    if jobs_may_run(home):
        return Fit(fits=False, message="Not known: the daemon is down, and its jobs may hold reservations.")
    snapshot, reading = read_without_daemon(read_settings(home.config))
    return fit(resources, user_name(os.getuid()), (), snapshot, time.time(), reading.problem)
