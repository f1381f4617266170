"""Each job's samples, in a file of fixed-size rows that is thinned as it grows."""

import math
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from heapq import nlargest
from itertools import pairwise
from pathlib import Path

from gpuq.models.usage import Sample, weighted_mean

# At this many rows a file is thinned to half of them, so it never takes 1 MB.
MAX_ROWS = 16_384
SHORTEST_BREAK_S = 0.05
_ROW = struct.Struct("<dfBiiibbb")
_UNKNOWN = -1


class SampleFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def append(self, job_id: int, samples: Iterable[Sample]) -> None:
        """On a full disk, the samples are dropped without an error."""
        path = self._folder / str(job_id)
        with suppress(OSError), open(path, "ab", buffering=0) as file:
            if torn := file.tell() % _ROW.size:
                file.truncate(file.tell() - torn)
            file.write(_pack(samples))
            if file.tell() >= MAX_ROWS * _ROW.size:
                thinned = path.with_suffix(".new")
                thinned.write_bytes(_pack(thin(self.read(job_id), MAX_ROWS // 2)))
                thinned.replace(path)

    def read(self, job_id: int) -> list[Sample]:
        try:
            data = (self._folder / str(job_id)).read_bytes()
        except FileNotFoundError:
            return []
        rows = _ROW.iter_unpack(data[: len(data) - len(data) % _ROW.size])
        return [Sample._make(_with_unknowns(row) if _UNKNOWN in row else row) for row in rows]

    def remove(self, job_id: int) -> None:
        (self._folder / str(job_id)).unlink(missing_ok=True)


def _with_unknowns(row: Sequence[float]) -> list[float | None]:
    return [None if value == _UNKNOWN else value for value in row]


def _pack(samples: Iterable[Sample]) -> bytes:
    return b"".join(_ROW.pack(*(_UNKNOWN if value is None else value for value in row)) for row in samples)


def thin(samples: Sequence[Sample], rows: int) -> list[Sample]:
    """Merges neighbours into about `rows` equal spans. Memory keeps its peak, and utilisation its mean."""
    if len(samples) <= rows:
        return list(samples)
    # Spans count sampled time, not clock time, so that a long wait between attempts takes up no rows.
    span_s = sum(sample.seconds for sample in samples) / rows or 1
    breaks = _breaks(samples, rows // 8)
    elapsed_s: dict[int, float] = defaultdict(float)
    spans: dict[tuple[int, int, int], list[Sample]] = defaultdict(list)
    for sample in samples:
        span = math.floor((elapsed_s[sample.gpu] + sample.seconds / 2) / span_s)
        spans[span, bisect_right(breaks, sample.at), sample.gpu].append(sample)
        elapsed_s[sample.gpu] += sample.seconds
    return sorted(map(_merge, spans.values()), key=lambda sample: (sample.at, sample.gpu))


def _breaks(samples: Sequence[Sample], most: int) -> list[float]:
    """The times of the rows after the longest breaks, which merging across would move: gaps, and new attempts."""
    breaks = [(later.at - later.seconds - earlier.at, later.at) for earlier, later in pairwise(samples)]
    return sorted(at for _, at in nlargest(most, (each for each in breaks if each[0] > SHORTEST_BREAK_S)))


def _merge(samples: list[Sample]) -> Sample:
    if len(samples) == 1:
        return samples[0]
    _, seconds, _, *columns = zip(*samples, strict=True)
    peaks = [max((value for value in column if value is not None), default=None) for column in columns[:3]]
    means = [weighted_mean(column, seconds) for column in columns[3:]]
    rounded = [None if mean is None else round(mean) for mean in means]
    return Sample._make([samples[-1].at, sum(seconds), samples[0].gpu, *peaks, *rounded])
