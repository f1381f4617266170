"""Whose fault it was that an attempt ran out of GPU memory, and what size would do."""

import math

from gpuq.models.job import Attempt, Job
from gpuq.models.states import Reason, State
from gpuq.units import format_size

# Of what a job may hold. A workspace that did not fit can be a large part of the rest.
NEAR_CAP = 0.75
# Cards of one model differ a little in what they offer, and a desktop may have a little of one.
ALIKE = 0.95
GIB = 1024


def room_mib(attempt: Attempt) -> int:
    """What it was promised on each card."""
    return attempt.reserved_mib or min(attempt.capacities_mib)


def explain(job: Job, crowded_by: str | None, tried_mib: int) -> tuple[Reason, str]:
    """For a job whose attempt holds its last usage. `tried_mib` is from its log, or 0."""
    attempt, failure = job.attempt, job.attempt.usage.out_of_memory
    limit = failure.limit if failure else None
    if limit == "script":
        return Reason.ERROR, "ran out of GPU memory at a limit that its own script set: raise that limit"
    held_mib = failure.held_mib if failure else attempt.usage.peak_mem_mib or 0
    asked_mib, promised_mib = held_mib + ((failure and failure.tried_mib) or tried_mib), room_mib(attempt)
    if limit != "cap" and asked_mib <= promised_mib:
        far_below = asked_mib < NEAR_CAP * promised_mib
        promise = format_size(promised_mib) if attempt.reserved_mib else "whole GPU"
        if crowded_by:
            return Reason.CROWDED_OUT, f"ran out of GPU memory because {crowded_by}"
        if _shared_its_whole_gpu(attempt) and not job.resources.auto_mem:
            way_out = ": without --time it waits for an empty GPU" if job.holder else ""
            return Reason.CROWDED_OUT, f"ran out of GPU memory on a GPU that it shared with a paused job{way_out}"
        if limit == "card" and (attempt.reserved_mib or far_below) and not _shared_its_whole_gpu(attempt):
            return Reason.CROWDED_OUT, (
                f"ran out of GPU memory within its {promise} because the card was full for a moment; "
                "the cause is not known"
            )
        if far_below and not job.resources.auto_mem:
            return Reason.OUT_OF_MEMORY, (
                f"ran out of GPU memory, but was not seen to come near its {promise}; the cause is not known: "
                "one allocation was too large, or another process took the room for a moment"
            )
    return Reason.OUT_OF_MEMORY, f"ran out of GPU memory {_where(job)}: {remedy(job, tried_mib)}"


def _shared_its_whole_gpu(attempt: Attempt) -> bool:
    return attempt.reserved_mib is None and attempt.usage.shared


def _where(job: Job) -> str:
    attempt = job.attempt
    if attempt.reserved_mib is None:
        return "on a GPU that it shared" if attempt.usage.shared else "with a whole GPU"
    if job.resources.auto_mem:
        return f"past the {format_size(attempt.reserved_mib)} that gpuq estimated"
    return f"at {format_size(attempt.reserved_mib)}"


def remedy(job: Job, tried_mib: int = 0) -> str:
    if not could_have_more(job.attempt):
        return "use a smaller batch or model"
    if job.resources.auto_mem and not job.holder:
        return f"it needs at least {format_size(_least_mib(job.attempt))}"
    mem = _next_size(job.attempt, tried_mib)
    if not job.holder:
        return f"try `gpuq rerun {job.id} --mem {mem}`"
    return (
        f"run it again, and it gets more; or ask for --mem {mem}" if job.resources.auto_mem else f"ask for --mem {mem}"
    )


def _next_size(attempt: Attempt, tried_mib: int) -> str:
    """A value for --mem. Among mixed cards `whole` could mean a small one, so there it is always a figure."""
    smallest_mib, largest_mib = _suitable_mib(attempt)
    wanted_mib = _least_mib(attempt) if attempt.usage.ran_out else (attempt.usage.peak_mem_mib or 0) + tried_mib
    gib = math.ceil(max(1.5 * room_mib(attempt), 1.1 * wanted_mib) / GIB)
    if gib * GIB <= largest_mib:
        return f"{gib}G"
    if smallest_mib >= ALIKE * largest_mib:
        return "whole"
    return f"{max(int(ALIKE * largest_mib), min(wanted_mib + GIB, largest_mib)) // GIB}G"


def _suitable_mib(attempt: Attempt) -> tuple[int, int]:
    return attempt.suitable_mib or (min(attempt.capacities_mib),) * 2


def could_have_more(attempt: Attempt) -> bool:
    """Whether some card here has more room than it had, and perhaps enough."""
    largest_mib = _suitable_mib(attempt)[1]
    had_all = attempt.reserved_mib is None and not attempt.usage.shared and room_mib(attempt) >= ALIKE * largest_mib
    return not had_all and _least_mib(attempt) <= largest_mib


def _least_mib(attempt: Attempt) -> int:
    """A lower bound of the need of an attempt that had too little."""
    failure = attempt.usage.out_of_memory
    wanted_mib = failure.live_mib + (failure.tried_mib or 0) if failure else attempt.usage.need_mib or 0
    return max(wanted_mib, 1 if _shared_its_whole_gpu(attempt) else room_mib(attempt))


def outgrown_mib(attempt: Attempt) -> int | None:
    """What an ended attempt needs at least, if it had too little, whatever its exit code."""
    result, failure = attempt.result, attempt.usage.out_of_memory
    if not (result and attempt.gpus):
        return None
    too_small = result.reason in (Reason.OUT_OF_MEMORY, Reason.OVER_RESERVATION)
    if failure and (result.state is State.SUCCEEDED or result.reason is Reason.ERROR):
        # A failure at a card that others had filled says nothing of its size.
        too_small = failure.limit in ("cap", None) or _least_mib(attempt) > room_mib(attempt)
    return _least_mib(attempt) if too_small else None
