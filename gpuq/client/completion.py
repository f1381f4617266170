"""Job ids for the shell's Tab key, which must neither start a daemon nor wait for one."""

import os
from collections.abc import Callable

from gpuq.client.connection import Client
from gpuq.errors import GpuqError
from gpuq.home import Home
from gpuq.host.accounts import user_name
from gpuq.models.states import State
from gpuq.models.views import JobLine, Status, SweepView
from gpuq.protocol import Look

TIMEOUT_S = 1
MAX_SUGGESTED = 50
_APPLIES: dict[str | None, Callable[[State], bool]] = {
    **dict.fromkeys(("cancel", "edit"), lambda state: not state.ended),
    "hold": lambda state: state is State.QUEUED,
    "release": lambda state: state is State.HELD,
    "rerun": lambda state: state.ended,
}


def own_ids(command: str | None) -> list[tuple[str, str]]:
    """Those of the caller's jobs that the command can act on, newest first, each with its state."""
    try:
        with Client(Home.find()) as client:
            client.socket.settimeout(TIMEOUT_S)
            status = client.call(Look(waiting=MAX_SUGGESTED, ended=MAX_SUGGESTED, user=user_name(os.getuid())), Status)
    except GpuqError:
        return []
    subjects: list[JobLine | SweepView] = [*status.jobs, *status.sweeps]
    applies = _APPLIES.get(command, lambda _: True)
    newest_first = sorted(subjects, key=lambda subject: -subject.id)
    return [(str(subject.id), subject.state) for subject in newest_first if applies(subject.state)]
