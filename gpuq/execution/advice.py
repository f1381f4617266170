"""One line of advice on an attempt, where its figures earn one."""

import math

from gpuq.models.job import Attempt
from gpuq.models.request import Resources
from gpuq.models.states import State
from gpuq.models.usage import CONCLUSIVE_S
from gpuq.units import format_size

STARVED_UTIL = 20
PEGGED_CORE = 0.9
MARGIN = 1.15


def advise(resources: Resources, attempt: Attempt, now: float) -> str | None:
    usage = attempt.usage
    if not attempt.gpus or usage.watched_s < CONCLUSIVE_S:
        return None
    touched = sum(gpu.peak_mib > 0 for gpu in usage.gpus.values())
    if not touched and not usage.framework:
        return "it never touched its GPU: move the model to the GPU, or submit it with --gpus 0"
    if 0 < touched < len(attempt.gpus):
        return f"it asked for {len(attempt.gpus)} GPUs and used {touched}: --gpus {touched} would have done"
    util = usage.mean_util
    if util is not None and util < STARVED_UTIL and usage.cpu_s >= PEGGED_CORE * attempt.seconds(now):
        return f"its GPU was {util:.0f}% busy while a CPU core was pegged: feed it faster, with more loader workers"
    succeeded = attempt.result is not None and attempt.result.state is State.SUCCEEDED
    if not succeeded or resources.auto_mem or not usage.peak_mem_mib:
        return None
    needed_mib = usage.peak_mem_mib
    if (framework := usage.framework) and not framework.pool_mib:
        # Where the framework keeps no figure for its pool, the pool grows in doubling steps, and the live tensors
        # are the real need.
        needed_mib = framework.total_mib or needed_mib
    enough_mib = 1024 * math.ceil(needed_mib * MARGIN / 1024)
    if enough_mib <= 0.7 * (attempt.reserved_mib or min(attempt.capacities_mib)):
        return f"--mem {format_size(enough_mib)} would have done, and would start sooner"
    return None
