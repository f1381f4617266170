"""Follows a job or a sweep to its end, through restarts of the daemon."""

import math
import time
from collections.abc import Generator, Iterator

from gpuq.client.connection import ANSWER_TIMEOUT_S, Client, Interrupted, NotRunning, Silent, Stopped
from gpuq.errors import Unavailable
from gpuq.home import Home
from gpuq.models.states import State
from gpuq.models.views import Shown
from gpuq.protocol import Show, Wait
from gpuq.units import format_duration

RECONNECT_S = 0.2
# The daemon can take this long to notice that a waiting client has gone, and counts its connection until then.
SHORT_WAIT_S = 5
POLL_S = 0.1


def follow(any_id: int | None, home: Home, timeout_s: float = math.inf) -> Generator[Shown]:
    """Yields the state of the job or sweep now and after each change, until it has ended."""
    may_start, seen, deadline = True, False, time.monotonic() + timeout_s
    while True:
        try:
            with Client.start(home) if may_start else Client(home) as client:
                for shown in _updates(client, any_id, deadline):
                    any_id, seen = shown.subject.id, True
                    yield shown
                    if shown.subject.ended_at:
                        return
        except Interrupted as error:
            # A daemon that was stopped on purpose stays stopped.
            may_start = not isinstance(error, Stopped)
        except NotRunning:
            if may_start and not seen:
                raise
        except Unavailable:
            if time.monotonic() < deadline:
                raise
        if time.monotonic() >= deadline:
            raise TimeoutError(f"Job {any_id} has not ended within {format_duration(timeout_s)}.")
        time.sleep(RECONNECT_S)


def _updates(client: Client, any_id: int | None, deadline: float) -> Iterator[Shown]:
    """A short wait polls, so that a loop of them does not use up the user's connections."""
    try:
        while deadline - time.monotonic() < SHORT_WAIT_S:
            yield (shown := client.call(Show(id=any_id, brief=True), Shown))
            if (left_s := deadline - time.monotonic()) <= 0:
                return
            any_id = shown.subject.id
            client.socket.settimeout(left_s + POLL_S)
            time.sleep(min(POLL_S, left_s))
    except Unavailable as error:
        # The job's host may be cut off, which `Wait` outlasts and `Show` does not.
        if isinstance(error, Interrupted | Silent):
            raise
    for shown in client.stream(Wait(id=any_id), Shown):
        yield shown
        client.socket.settimeout(max(1e-3, min(ANSWER_TIMEOUT_S, deadline - time.monotonic())))


def exit_code(shown: Shown) -> int:
    """The job's exit code, or 1 if it did not succeed and has no code other than 0."""
    if shown.subject.state is State.SUCCEEDED:
        return 0
    return (shown.job and shown.job.exit_code) or 1
