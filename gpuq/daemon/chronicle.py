"""What the daemon writes down for reports and timelines."""

from collections.abc import Sequence

from gpuq.daemon.configuration import Configuration
from gpuq.daemon.journal import Journal
from gpuq.daemon.run import Run
from gpuq.home import Home
from gpuq.machine.survey import Survey
from gpuq.records.job import Job


class Chronicle:
    def __init__(self, home: Home, journal: Journal, configuration: Configuration) -> None:
        self._journal = journal

    def note_sample(self, survey: Survey, runs: Sequence[Run]) -> None:
        pass

    def note_attempt(self, job: Job) -> None:
        """Its last attempt has just ended. This is on the way from one job's end to the next one's start."""

    async def forget_old(self, before: float) -> None:
        pass
