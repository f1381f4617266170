"""A job's results: the figures that it reports in its log, and those that a pattern finds there.

A job reports by printing a line such as `gpuq-result loss=0.12 accuracy=0.9`, which takes no library in any language.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from gpuq.client.logs import open_log
from gpuq.client.search import readable_jobs
from gpuq.errors import Refused
from gpuq.models.found import FoundJob

MARK = b"gpuq-result"
BLOCK = 1024 * 1024
LONGEST_LINE = 64 * 1024
MAX_FIGURES, MAX_PATTERNS, LONGEST_PATTERN = 100, 20, 1000

_NUMBER = r"[-+]?(?:(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][-+]?[0-9]{1,4})?|(?i:nan|inf(?:inity)?))"
# A number ends here, so that 1.2.3, 3rd and info are not numbers.
_END = r"(?!\w|[.,][0-9])"
# PyTorch prints tensor(0.5), and NumPy np.float32(0.5).
_WRAPPER = r"(?:(?:tensor|np\.\w+|Array)\()?"
_REPORTED = re.compile(rf"(?<![\w./@-])([^\W\d][\w./@-]{{0,63}}) *= *{_WRAPPER}(?>({_NUMBER})){_END}")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

type Figures = dict[str, float]


def as_number(text: str) -> float | None:
    if not re.fullmatch(_NUMBER, word := text.strip()):
        return None
    return int(word) if word.lstrip("+-").isdecimal() else float(word)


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
            regex = re.compile(rf"(?<![\w/]){words}[ \t:='\"]*{_WRAPPER}(?>({_NUMBER})){_END}", re.IGNORECASE)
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


def _blocks_from_end(file: BinaryIO) -> Iterator[bytes]:
    """Each is whole lines, unless a line is longer than any that holds a result."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = max(0, end - BLOCK)
        block = os.pread(file.fileno(), end - start, start)
        line_end = re.search(rb"[\r\n]", block[:LONGEST_LINE]) if start else None
        skipped = line_end.start() if line_end else 0
        yield block[skipped:]
        end = start + skipped


def _lines(block: bytes) -> list[str]:
    return [line[:LONGEST_LINE] for line in _COLOUR.sub("", block.decode(errors="replace")).splitlines()]


def reported(file: BinaryIO) -> Figures:
    """The last value of each name."""
    figures: Figures = {}
    for block in _blocks_from_end(file):
        end = len(block)
        while (start := block.rfind(MARK, 0, end)) >= 0:
            line_end = block.find(b"\n", start, end)
            rest = _lines(block[start : min(end if line_end < 0 else line_end, start + LONGEST_LINE)])[0]
            for name, text in dict(_REPORTED.findall(rest)).items():
                if name not in figures and len(figures) < MAX_FIGURES and (number := as_number(text)) is not None:
                    figures[name] = number
            end = start
    return figures


def _matched(file: BinaryIO, patterns: Iterable[Pattern]) -> Figures:
    figures, left = dict[str, float](), list(patterns)
    blocks = _blocks_from_end(file)
    while left and (block := next(blocks, None)) is not None:
        lines = [line for line in _lines(block) if not line.startswith("gpuq: ")]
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
