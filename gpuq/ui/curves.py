"""A job's samples as curves, the same for a terminal, a page and a picture."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuq.client.connection import Client
from gpuq.models.usage import Sample, weighted_mean
from gpuq.models.views import Samples
from gpuq.protocol import ReadSamples
from gpuq.units import format_size

Values = Sequence[float | None]  # evenly spaced in time; None is unknown


@dataclass(frozen=True, kw_only=True)
class Chart:
    gpu: int
    title: str
    summary: str
    job: Values
    card: Values  # everyone's use, the job's included
    top: float
    top_label: str
    limit: float | None = None  # the reservation
    seconds: float


def read_samples(client: Client, request: ReadSamples) -> Samples:
    pages = list(client.stream(request, Samples))
    return pages[0].but(rows=tuple(row for page in pages for row in page.rows))


def charts(samples: Samples, columns: int) -> list[tuple[Chart, Chart]]:
    """Returns a memory and a utilisation chart for each GPU. Time between the job's attempts is left out."""
    by_gpu: dict[int, list[Sample]] = defaultdict(list)
    for row in samples.rows:
        by_gpu[row.gpu].append(row)
    return [_charts_of(rows, samples.job.reserved_mib, columns) for _, rows in sorted(by_gpu.items())]


def _charts_of(rows: Sequence[Sample], reserved_mib: int | None, columns: int) -> tuple[Chart, Chart]:
    gpu, seconds = rows[0].gpu, sum(row.seconds for row in rows)
    spans = _spread(rows, columns)
    peak_mib = _peak(rows, lambda row: row.job_mib)
    top_mib = max(row.total_mib or row.card_mib or row.job_mib or 1 for row in rows)
    peak = "the job's own is unknown" if peak_mib is None else f"peak {format_size(peak_mib)}"
    memory = Chart(
        gpu=gpu,
        title=f"GPU {gpu} memory",
        summary=peak + (f", {format_size(reserved_mib)} reserved" if reserved_mib else ""),
        job=[_peak(span, lambda row: row.job_mib) for span in spans],
        card=[_peak(span, lambda row: row.card_mib) for span in spans],
        top=top_mib,
        top_label=format_size(top_mib),
        limit=reserved_mib,
        seconds=seconds,
    )
    mean = _mean(rows, lambda row: row.job_util)
    utilisation = Chart(
        gpu=gpu,
        title=f"GPU {gpu} busy",
        summary="the job's own is unknown" if mean is None else f"mean {mean:.0f}%",
        job=[_mean(span, lambda row: row.job_util) for span in spans],
        card=[_mean(span, lambda row: row.card_util) for span in spans],
        top=100,
        top_label="100%",
        seconds=seconds,
    )
    return memory, utilisation


def _spread(rows: Sequence[Sample], columns: int) -> list[list[Sample]]:
    """Puts each row in every column that its time overlaps, and in at least one."""
    scale = columns / (sum(row.seconds for row in rows) or 1)
    spans: list[list[Sample]] = [[] for _ in range(columns)]
    elapsed_s = 0.0
    for row in rows:
        first = min(columns - 1, math.floor(elapsed_s * scale))
        elapsed_s += row.seconds
        for span in spans[first : max(first + 1, math.ceil(elapsed_s * scale))]:
            span.append(row)
    return spans


def _peak(rows: Sequence[Sample], figure: Callable[[Sample], int | None]) -> int | None:
    return max((value for value in map(figure, rows) if value is not None), default=None)


def _mean(rows: Sequence[Sample], figure: Callable[[Sample], int | None]) -> float | None:
    return weighted_mean(list(map(figure, rows)), [row.seconds for row in rows])


def outline(values: Values, top: float) -> list[tuple[float, float]]:
    """The corners of the area under a curve, as fractions: x from the left, y from the top. Unknowns leave a gap."""
    corners, level = [(0.0, 1.0)], 1.0
    for place, value in enumerate([*values, 0]):
        if (new_level := 1 - min(1, (value or 0) / top)) != level:
            corners += [(place / len(values), level), (place / len(values), new_level)]
            level = new_level
    return [*corners, (1.0, 1.0)]
