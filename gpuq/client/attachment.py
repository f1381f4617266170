"""Holds a place on the GPUs for the calling process: `gpuq run` and `gpuq.reserve`."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from gpuq.caps.peaks import framework_peak, last_error, read_all_reports
from gpuq.client.connection import Client, Interrupted, NotRunning, ask
from gpuq.client.waiting import POLL_S, RECONNECT_S, follow
from gpuq.containers.folder import LEFT_BEHIND, ContainerFolder
from gpuq.containers.running import JobContainers
from gpuq.errors import GpuqError, NoRoom, Refused
from gpuq.execution import private_folder
from gpuq.execution.environment import environment_for, own_port
from gpuq.home import Home
from gpuq.models.attempt_files import LaunchFile
from gpuq.models.base import Record
from gpuq.models.states import State
from gpuq.models.views import JobView, Shown
from gpuq.protocol import Attach, Cancel, Detach, Message, Submit, Submitted
from gpuq.text import printable, sooner_with_limit

# Long enough for a restart of the daemon, and short enough not to hold a terminal up.
PATIENCE_S = 15
# A container's watcher ends a moment after its client.
WATCHER_ENDS_S = 2


class Attachment:
    def __init__(self, request: Submit, wait: bool, on_waiting: Callable[[int, str], None]) -> None:
        """Returns once the job has its place."""
        self._home = Home.find()
        submitted = ask(request, Submitted)
        assert submitted.id
        self.id = submitted.id
        try:
            if submitted.state is not State.RUNNING:
                if not wait:
                    sooner = f" With {submitted.instead} it would." if submitted.instead else ""
                    raise NoRoom(f"It cannot start now: {submitted.message}.{sooner}")
                self._wait_for_place(on_waiting, sooner_with_limit(self.id, submitted.instead))
            launch = self._insist(Attach(id=self.id), LaunchFile)
        except BaseException:
            with suppress(GpuqError):  # the daemon also notices when this process ends
                ask(Cancel(ids=(self.id,)), Message)
            raise
        self.gpus = launch.job.attempt.gpus
        self._launch = launch
        with suppress(OSError):  # the job then has no framework figure
            os.mkdir(launch.peaks_folder, 0o700)
        self._held = ExitStack()
        self.environment = environment_for(launch, os.environ, self._held.enter_context(own_port()))

    def _wait_for_place(self, on_waiting: Callable[[int, str], None], advice: str) -> None:
        said = None
        with closing(follow(self.id, self._home)) as updates:
            for view in (shown.subject for shown in updates):
                if view.state is State.RUNNING:
                    return
                if view.ended_at:
                    raise Refused(f"Job {self.id} never started: {view.message}.")
                if view.message and view.message != said:
                    on_waiting(self.id, f"{view.message}.{advice}" if advice and not said else view.message)
                    said = view.message

    def detach(self, code: int = 0) -> JobView:
        """The place is given up once the job's last process has ended."""
        folder = self._launch.peaks_folder
        reports = read_all_reports(folder)
        framework = framework_peak(reports, self._launch.context_mib)
        request = Detach(id=self.id, code=code, framework=framework, error=printable(last_error(reports))[:2000])
        self._remove_folder()
        self._held.close()
        view = self._insist(request, Shown).job
        assert view
        return view

    def _remove_folder(self) -> None:
        """Unless a container still runs. The daemon knows it by that folder, which its watcher then removes."""
        folder = ContainerFolder(self._launch.peaks_folder)
        containers, deadline = JobContainers(folder.peaks, os.getuid()), time.monotonic() + WATCHER_ENDS_S
        folder.mark(LEFT_BEHIND)
        while not containers.running() and containers.watchers() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        if not (containers.running() or containers.watchers()):
            private_folder.remove(folder.peaks)

    def _insist[Reply: Record](self, request: Record, reply: type[Reply]) -> Reply:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                with Client.start(self._home) as client:
                    return client.call(request, reply)
            except NotRunning, Interrupted:
                if time.monotonic() > deadline:
                    raise
                time.sleep(RECONNECT_S)
