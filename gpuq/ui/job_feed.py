"""One job or sweep, read again and again for a live view."""

import math
import time
from dataclasses import dataclass

from gpuq.client.feed import connect
from gpuq.home import Home
from gpuq.models.views import Samples, Shown
from gpuq.protocol import ReadSamples, Show
from gpuq.ui.curves import read_samples
from gpuq.ui.facts import job_facts, sweep_facts

ROWS_PER_GPU = 400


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
