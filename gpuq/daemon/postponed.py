"""Jobs that could not start because their folder, program or log was out of reach, and when each tries again."""

import time
from dataclasses import dataclass, field

from gpuq.daemon.job_table import JobTable
from gpuq.models.job import Job
from gpuq.models.states import Reason

SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 1, 60


@dataclass
class _Group:
    """Jobs that probably share their trouble. They try one at a time, so that they take nobody else's turn."""

    began_at: float = field(default_factory=time.monotonic)
    tried_at: float = field(default_factory=time.monotonic)
    ids: dict[int, None] = field(default_factory=dict)  # the one that has waited longest for a try is first


class Postponed:
    def __init__(self, job_table: JobTable) -> None:
        self._job_table = job_table
        # The rest of such a sweep fails at once, or each few members would wait out the whole time anew.
        self.sweeps_given_up: set[int] = set()
        self._groups: dict[tuple[int, str], _Group] = {}

    def add(self, job: Job) -> None:
        self._groups.setdefault(_key(job), _Group()).ids[job.id] = None

    def try_next(self) -> None:
        now = time.monotonic()
        for key, group in list(self._groups.items()):
            pause_s = min(max((now - group.began_at) / 4, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)
            if group.ids and now - group.tried_at >= pause_s:
                job_id = next(iter(group.ids))
                del group.ids[job_id]
                if self._job_table.try_again(job_id):
                    group.tried_at = now
            elif not group.ids and now - group.tried_at > 2 * LONGEST_PAUSE_S:
                del self._groups[key]

    def try_all_like(self, job: Job) -> None:
        """For when this job's trouble is over, or it has given up."""
        if job.sweep and job.attempt.result and job.attempt.result.reason is Reason.NOT_STARTED:
            self.sweeps_given_up.add(job.sweep)
        for job_id in self._groups.pop(_key(job), _Group()).ids:
            self._job_table.try_again(job_id)


def _key(job: Job) -> tuple[int, str]:
    return job.account.uid, job.command.folder
