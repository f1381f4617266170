"""Finds out whether CUDA starts, so that a broken driver makes jobs wait instead of failing them one by one."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Iterable

from gpuq.host.cuda_probe import REMEDY, probe

RECHECK_EVERY_S = 3

log = logging.getLogger(__name__)


class CudaCheck:
    def __init__(self) -> None:
        self.problems: dict[str, str] = {}  # by GPU UUID
        self._checked_at = -math.inf

    async def check(self, suspects: Collection[str], usable: Collection[str], timeout_s: float) -> None:
        """Tries the suspects, and now and then the GPUs that failed before. All are UUIDs."""
        before = {uuid: problem for uuid, problem in self.problems.items() if uuid in usable}
        due = before if time.monotonic() - self._checked_at > RECHECK_EVERY_S else ()
        tried = {uuid for uuid in suspects if uuid in usable and uuid not in before} | set(due)
        found = await _probe_each(tried, timeout_s)
        if found.keys() - before.keys():
            # The cause is seldom one GPU's alone, and each would otherwise cost a job an attempt.
            found |= await _probe_each(set(usable) - tried - before.keys(), timeout_s)
            log.warning("%s: %s.", next(iter(found.values())), REMEDY)
        self.problems = {uuid: problem for uuid, problem in before.items() if uuid not in tried} | found
        if tried:
            self._checked_at = time.monotonic()
            if before and not self.problems:
                log.info("CUDA starts again.")


async def _probe_each(uuids: Iterable[str], timeout_s: float) -> dict[str, str]:
    probes = {uuid: asyncio.to_thread(probe, uuid, timeout_s) for uuid in uuids}
    answers = await asyncio.gather(*probes.values())
    return {uuid: problem for uuid, problem in zip(probes, answers, strict=True) if problem}
