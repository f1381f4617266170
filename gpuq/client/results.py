"""Jobs' results side by side: the figures that they report, and those that a pattern finds in their logs."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from gpuq.client.logs import open_log
from gpuq.client.search import readable_jobs
from gpuq.errors import Refused
from gpuq.execution.figures import FIGURE, Figures, as_number, blocks_from_end, plain_lines, reported
from gpuq.models.found import FoundJob

MAX_PATTERNS, LONGEST_PATTERN = 20, 1000


@dataclass(frozen=True)
class Pattern:
    name: str
    regex: re.Pattern[str]
    group: int

    @classmethod
    def parse(cls, text: str) -> Pattern:
        """With a group it is a regular expression. Otherwise it is the label that the figure follows."""
        if not text.strip() or len(text) > LONGEST_PATTERN:
            raise Refused("--pattern is empty or too long: give the words before the figure, such as 'val loss'.")
        label = re.match(r"(?:[\w./@ -](?![*?+]))*", re.sub(r"^(\(\?\w+\)|\\b|\W)*", "", text))
        name = "_".join(label[0].strip(" .-").split()) if label else ""
        if "(" not in text or not re.search(r"\((\?P<|[^)]*[\\\[.+*])", text):  # as in `time (s)`
            words = r"[ \t]+".join(map(re.escape, text.split()))
            regex = re.compile(rf"(?<![\w/]){words}[ \t:='\"]*{FIGURE}", re.IGNORECASE)
            return cls(name or "result", regex, 1)
        try:
            regex = re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise Refused(f"--pattern {text!r} is not a regular expression ({error}): correct it.") from None
        if not regex.groups:
            raise Refused(f"--pattern {text!r} has no group: put the figure in brackets, as in 'loss=(\\S+)'.")
        name, group = next(iter(regex.groupindex.items()), (name or "result", 1))
        return cls(name, regex, group)

    def last_in(self, lines: Sequence[str]) -> float | None:
        for line in reversed(lines):
            for match in reversed(list(self.regex.finditer(line))):
                if (number := as_number((match[self.group] or "").rstrip(",;%"))) is not None:
                    return number
        return None


def _matched(file: BinaryIO, patterns: Iterable[Pattern]) -> Figures:
    figures, left = dict[str, float](), list(patterns)
    blocks = blocks_from_end(file)
    while left and (block := next(blocks, None)) is not None:
        lines = [line for line in plain_lines(block) if not line.startswith("gpuq: ")]
        figures |= {pattern.name: number for pattern in left if (number := pattern.last_in(lines)) is not None}
        left = [pattern for pattern in left if pattern.name not in figures]
    return figures


@dataclass
class Comparison:
    """Jobs side by side, each with its sweep's values and its results."""

    jobs: list[FoundJob]
    results: dict[int, Figures]
    notes: list[str]  # why some have no results

    @classmethod
    def read(cls, ids: Sequence[int], texts: Sequence[str] = ()) -> Comparison:
        patterns = list(map(Pattern.parse, texts))
        if len(patterns) > MAX_PATTERNS or len({pattern.name for pattern in patterns}) < len(patterns):
            raise Refused(f"Give at most {MAX_PATTERNS} patterns with different names: (?P<name>...) names one.")
        notes: list[str] = []
        jobs = readable_jobs(ids, notes.append)
        comparison = cls(jobs, {job.id: {} for job in jobs}, notes)
        ran = [job for job in jobs if job.attempt and job.log]
        files = {job.id: comparison._read(job, patterns) for job in ran}
        # With one file for several jobs, the last figure in it would be given to them all.
        writers = Counter(filter(None, files.values()))
        if shared := [job for job in ran if writers[files[job.id] or (0, 0)] > 1]:
            comparison.results |= {job.id: {} for job in shared}
            comparison.notes.append(f"Several jobs wrote to {shared[0].log}, so their results cannot be told apart.")
        return comparison

    def _read(self, job: FoundJob, patterns: Sequence[Pattern]) -> tuple[int, int] | None:
        """Returns the device and inode of the log."""
        try:
            if file := open_log(job):
                with file:
                    self.results[job.id] = reported(file) | _matched(file, patterns)
                    # Progress bars and loggers write to stderr, which a Slurm script can keep apart.
                    if job.error_log and (errors := open_log(job.but(log=job.error_log))):
                        with errors:
                            self.results[job.id] = reported(errors) | _matched(errors, patterns) | self.results[job.id]
                    status = os.fstat(file.fileno())
                    return status.st_dev, status.st_ino
            if job.ended_at and job.exit_code is not None:
                self.notes.append(f"The log of job {job.id} has been moved or deleted.")
        except Refused as error:
            self.notes.append(str(error))
        return None

    @property
    def parameters(self) -> list[str]:
        return list(dict.fromkeys(name for job in self.jobs for name in job.parameters))

    @property
    def figures(self) -> list[str]:
        return list(dict.fromkeys(name for figures in self.results.values() for name in figures))

    def rows(self, now: float) -> list[dict[str, object]]:
        """All have the same keys. A name that is taken gets `parameter.` or `result.` before it."""
        own = ("id", "name", "state", "run_s", "peak_mem_mib")
        parameters = {name: f"parameter.{name}" if name in own else name for name in self.parameters}
        figures = {name: f"result.{name}" if name in (*own, *parameters) else name for name in self.figures}
        return [
            {"id": job.id, "name": job.name, "state": str(job.state)}
            | {column: _typed(job.parameters.get(name)) for name, column in parameters.items()}
            | {column: self.results[job.id].get(name) for name, column in figures.items()}
            | {"run_s": job.run_s(now), "peak_mem_mib": job.peak_mem_mib}
            for job in self.jobs
        ]


def _typed(value: str | None) -> object:
    """A sweep's value as a number, unless it is a label such as 007 or nan."""
    number = as_number(value) if value and re.match(r"-?(0(?![0-9])|[1-9.])", value) else None
    return value if number is None else number


def sort_rows(rows: list[dict[str, object]], column: str, descending: bool) -> None:
    """Rows with no value, or with NaN, go last either way."""
    known = list(rows[0]) if rows else []
    alike = [name for name in known if name.casefold() == column.strip().casefold()]
    if rows and column not in known and not alike:
        raise Refused(f"--sort {column[:100]!r} is not a column: choose among {', '.join(known)}.")
    name = column if column in known or not alike else alike[0]

    def is_missing(row: dict[str, object]) -> bool:
        return (value := row[name]) is None or (isinstance(value, float) and math.isnan(value))

    rows.sort(key=lambda row: (isinstance(row[name], str), 0 if is_missing(row) else row[name]), reverse=descending)
    rows.sort(key=is_missing)
