"""Reads a job's samples, once or repeatedly, and turns them into curves for a terminal, a page or a picture."""

import math
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import ne

from gpuq.client.connection import Client
from gpuq.home import Home
from gpuq.models.usage import LATE_S, Sample, weighted_mean
from gpuq.models.views import AttemptView, Samples, Shown
from gpuq.protocol import ReadSamples, Show
from gpuq.units import format_size
lazy from gpuq.client.feed import connect
lazy from gpuq.ui.facts import job_facts, sweep_facts

ROWS_PER_GPU = 400
MAX_ATTEMPTS = 4
Values = Sequence[float | None]  # evenly spaced in time; None is unknown


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    summary: str
    job: Values
    card: Values  # everyone's use, the job's included
    gaps: Sequence[bool]  # where nothing was read
    top: float
    top_label: str
    limit: float | None = None  # the reservation
    seconds: float


def read_samples(client: Client, request: ReadSamples) -> Samples:
    pages = list(client.stream(request, Samples))
    return pages[0].but(rows=tuple(row for page in pages for row in page.rows))


def charts(samples: Samples, columns: int) -> list[tuple[Chart, Chart]]:
    """Returns a memory and a utilisation chart for each GPU of the last few attempts, the latest first."""
    grouped = defaultdict[int, defaultdict[int, list[Sample]]](lambda: defaultdict(list))
    attempts = samples.attempts or (AttemptView(number=1, started_at=0, reserved_mib=samples.job.reserved_mib),)
    starts = [attempt.started_at for attempt in attempts]
    for row in samples.rows:
        # Rows from before the first attempt that is listed are those of attempts that no longer are.
        if (place := bisect_right(starts, row.at) - 1) >= 0 or attempts[0].number == 1:
            grouped[max(0, place)][row.gpu].append(row)
    return [
        _charts_of(rows, attempts[place], len(attempts) > 1, columns)
        for place in sorted(grouped, reverse=True)[:MAX_ATTEMPTS]
        for _, rows in sorted(grouped[place].items())
    ]


def _charts_of(rows: Sequence[Sample], attempt: AttemptView, numbered: bool, columns: int) -> tuple[Chart, Chart]:
    gpu = rows[0].gpu
    where = f"Attempt {attempt.number}, GPU {gpu}" if numbered else f"GPU {gpu}"
    reserved_mib = attempt.reserved_mib if gpu in attempt.gpus or not attempt.gpus else None
    spans, seconds = _spread(rows, attempt, columns)
    gaps = [not span for span in spans]
    peak_mib = _peak(rows, lambda row: row.job_mib)
    top_mib = max(row.total_mib or row.card_mib or row.job_mib or 1 for row in rows)
    at_least = "at least " * (attempt.peak_partial or any(gaps))
    peak = "the job's own is unknown" if peak_mib is None else f"peak {at_least}{format_size(peak_mib)}"
    memory = Chart(
        title=f"{where} memory",
        summary=peak + (f", {format_size(reserved_mib)} reserved" if reserved_mib else ""),
        job=[_peak(span, lambda row: row.job_mib) for span in spans],
        card=[_peak(span, lambda row: row.card_mib) for span in spans],
        gaps=gaps,
        top=top_mib,
        top_label=format_size(top_mib),
        limit=reserved_mib,
        seconds=seconds,
    )
    mean = _mean(rows, lambda row: row.job_util)
    utilisation = Chart(
        title=f"{where} busy",
        summary="the job's own is unknown" if mean is None else f"mean {mean:.0f}%",
        job=[_mean(span, lambda row: row.job_util) for span in spans],
        card=[_mean(span, lambda row: row.card_util) for span in spans],
        gaps=gaps,
        top=100,
        top_label="100%",
        seconds=seconds,
    )
    return memory, utilisation


def _spread(rows: Sequence[Sample], attempt: AttemptView, columns: int) -> tuple[list[list[Sample]], float]:
    """Puts each row in every column that its time overlaps, and in at least one. Also returns the time in all."""

    def gap_s(start: float, end: float) -> float:
        return end - start if end - start > LATE_S else 0

    # The attempt's own times count only on a card that it was given, and unless the clock was set in between.
    bounded = rows[0].gpu in attempt.gpus and attempt.started_at <= rows[0].at
    ends = [attempt.started_at if bounded else math.inf, *(row.at for row in rows)]
    gaps = [gap_s(before, row.at - row.seconds) for before, row in zip(ends, rows, strict=False)]
    seconds = sum(gaps) + sum(row.seconds for row in rows)
    if bounded and attempt.ended_at:
        seconds += gap_s(rows[-1].at, attempt.ended_at)
    scale = columns / (seconds or 1)
    spans: list[list[Sample]] = [[] for _ in range(columns)]
    elapsed_s = 0.0
    for row, gap in zip(rows, gaps, strict=True):
        first = min(columns - 1, math.floor((elapsed_s + gap) * scale))
        elapsed_s += gap + row.seconds
        for span in spans[first : max(first + 1, math.ceil(elapsed_s * scale))]:
            span.append(row)
    return (spans if seconds else [list(rows)] * columns), seconds


def _peak(rows: Sequence[Sample], figure: Callable[[Sample], int | None]) -> int | None:
    return max((value for value in map(figure, rows) if value is not None), default=None)


def _mean(rows: Sequence[Sample], figure: Callable[[Sample], int | None]) -> float | None:
    return weighted_mean(list(map(figure, rows)), [row.seconds for row in rows])


def gap_spans(chart: Chart) -> list[tuple[float, float]]:
    """The start and the end of each gap, as fractions of the width."""
    edges = [place / len(chart.gaps) for place, pair in enumerate(pairwise([False, *chart.gaps, False])) if ne(*pair)]
    return list(zip(edges[::2], edges[1::2], strict=True))


def outline(values: Values, top: float) -> list[tuple[float, float]]:
    """The corners of the area under a curve, as fractions: x from the left, y from the top. Unknowns leave a gap."""
    corners, level = [(0.0, 1.0)], 1.0
    for place, value in enumerate([*values, 0]):
        if (new_level := 1 - min(1, (value or 0) / top)) != level:
            corners += [(place / len(values), level), (place / len(values), new_level)]
            level = new_level
    return [*corners, (1.0, 1.0)]


@dataclass(frozen=True)
class Detail:
    shown: Shown
    samples: Samples | None  # None for a sweep

    @property
    def facts(self) -> list[tuple[str, list[str]]]:
        """What `gpuq show` prints."""
        job, sweep = self.shown.job, self.shown.sweep
        facts = job_facts(job, time.time()) if job else sweep_facts(sweep) if sweep else ()
        return [(label, [value] if isinstance(value, str) else list(value)) for label, value in facts if value]


class JobFeed:
    """Reads one job or sweep repeatedly, for a live view."""

    def __init__(self, home: Home, any_id: int, public: bool = False) -> None:
        self._home, self.id, self._public = home, any_id, public
        self._samples: Samples | None = None
        self._due_at = -math.inf

    def read(self) -> Detail:
        with connect(self._home) as client:
            shown = client.call(Show(id=self.id, public=self._public), Shown)
            job, known = shown.job, self._samples
            if job and (not known or known.job.state is not job.state or time.monotonic() >= self._due_at):
                rows = ROWS_PER_GPU * max(1, len(job.gpus))
                self._samples = read_samples(client, ReadSamples(id=self.id, rows=rows, public=self._public))
                # A long job's samples cost the most to read and change the least, so wait for one more row's time.
                row_s = sum(row.seconds for row in self._samples.rows) / rows
                self._due_at = math.inf if job.ended_at else time.monotonic() + row_s
        return Detail(shown, self._samples)
