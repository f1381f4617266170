"""Follows a job or a sweep to its end, through restarts of the daemon."""

import time
from collections.abc import Iterator

from gpuq.client.connection import Client, Interrupted, NotRunning, Stopped
from gpuq.home import Home
from gpuq.protocol import Wait
from gpuq.records.states import State
from gpuq.records.views import Shown

RECONNECT_S = 0.2


def follow(any_id: int | None, home: Home) -> Iterator[Shown]:
    """Yields how it stands now and after each change. The last has ended."""
    may_start, seen = True, False
    while True:
        try:
            with Client.start(home) if may_start else Client(home) as client:
                for shown in client.stream(Wait(id=any_id), Shown):
                    any_id, seen = shown.subject.id, True
                    yield shown
                return
        except Interrupted as error:
            # A daemon that was stopped on purpose stays stopped.
            may_start = not isinstance(error, Stopped)
        except NotRunning:
            if may_start and not seen:
                raise
        time.sleep(RECONNECT_S)


def exit_code(shown: Shown) -> int:
    """The job's own. Where it has none, or was stopped and still exited with 0, it is 1."""
    if shown.subject.state is State.SUCCEEDED:
        return 0
    return (shown.job and shown.job.exit_code) or 1
