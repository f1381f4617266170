"""Who still waits for whom. Either end can be a job or a sweep."""

from collections import defaultdict
from collections.abc import Callable, Collection

from gpuq.models.job import Job


class Dependencies:
    def __init__(self) -> None:
        self._unmet: dict[int, set[int]] = {}
        self._dependents: dict[int, dict[int, bool]] = defaultdict(dict)  # and whether each needs success

    def add(self, dependent: int, job: Job, is_open: Callable[[int], bool]) -> None:
        """An end and what it does to dependents are stored together, so whatever has ended is met."""
        for needed, on_success in (dict.fromkeys(job.after_any, False) | dict.fromkeys(job.after, True)).items():
            if is_open(needed):
                self._unmet.setdefault(dependent, set()).add(needed)
                self._dependents[needed][dependent] = on_success

    def unmet(self, dependent: int) -> Collection[int]:
        return self._unmet.get(dependent, ())

    def end(self, ended: int, succeeded: bool) -> tuple[list[int], list[int]]:
        """The dependents that are now free to start, and those that never will be."""
        for needed in self._unmet.pop(ended, ()):
            self._dependents[needed].pop(ended)
        freed, doomed = [], []
        for dependent, on_success in self._dependents.pop(ended, {}).items():
            self._unmet[dependent].remove(ended)
            if on_success and not succeeded:
                doomed.append(dependent)
            elif not self._unmet[dependent]:
                freed.append(dependent)
        return freed, doomed
