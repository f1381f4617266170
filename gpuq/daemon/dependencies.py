"""Which jobs wait for which others to end."""

from collections import defaultdict
from collections.abc import Callable, Collection

from gpuq.models.job import Job, Result
from gpuq.models.states import Reason, State


class Dependencies:
    def __init__(self) -> None:
        self._unmet: dict[int, set[int]] = {}
        self._dependents: dict[int, dict[int, bool | None]] = defaultdict(dict)  # and whether each needs success

    def add(self, dependent: int, job: Job, is_open: Callable[[int], bool]) -> None:
        """Only open jobs can be unmet: a failure cancels its dependents in the transaction that stores it."""
        for ids, success in ((job.after_any, None), (job.after_failure, False), (job.after, True)):
            for needed in filter(is_open, ids):
                self._unmet.setdefault(dependent, set()).add(needed)
                self._dependents[needed][dependent] = success

    def add_one(self, dependent: int, needed: int) -> None:
        """However that one ends."""
        self._unmet.setdefault(dependent, set()).add(needed)
        self._dependents[needed].setdefault(dependent, None)

    def unmet(self, dependent: int) -> Collection[int]:
        return self._unmet.get(dependent, ())

    def end(self, ended: int, succeeded: bool) -> tuple[list[int], list[int]]:
        """The dependents that are now free to start, and those that never will be."""
        for needed in self._unmet.pop(ended, ()):
            self._dependents[needed].pop(ended)
        freed, doomed = [], []
        for dependent, success in self._dependents.pop(ended, {}).items():
            self._unmet[dependent].remove(ended)
            if success not in (None, succeeded):
                doomed.append(dependent)
            elif not self._unmet[dependent]:
                freed.append(dependent)
        return freed, doomed


def never_runs(needed: int, state: State) -> Result:
    ending = "failed" if state is State.FAILED else "was cancelled"
    message = f"it was to run after job {needed}, which {ending}"
    if state is State.SUCCEEDED:
        message = f"it was to run only if job {needed} failed, and that succeeded"
    return Result(state=State.CANCELLED, reason=Reason.DEPENDENCY, message=message)
