"""Whether a request could start this moment, in room that is neither kept for a waiting job nor booked."""

from collections.abc import Sequence

from gpuq.models.request import Resources
from gpuq.models.views import Fit
from gpuq.scheduler.admission import refusal
from gpuq.scheduler.explain import reason_for
from gpuq.scheduler.plan import finished_round
from gpuq.scheduler.snapshot import Signature, Snapshot, WaitingJob
from gpuq.text import name_gpus
from gpuq.units import format_size


def no_driver(problem: str | None) -> str:
    return f"No GPU can be used, as {problem}: check that nvidia-smi works, or add --gpus 0 to run without one."


def fit(
    resources: Resources, user: str, groups: Sequence[str], snapshot: Snapshot, now: float, problem: str | None
) -> Fit:
    """`problem` says why the driver cannot be read, if it cannot."""
    if resources.gpus and not snapshot.cards:
        return Fit(fits=False, message=no_driver(problem))
    if cause := refusal(resources, user, groups, snapshot.cards, snapshot.rules, snapshot.ram_mib):
        return Fit(fits=False, message=cause)
    signature = Signature(user=user, program="", words=())
    job = WaitingJob(id=0, user=user, groups=tuple(groups), resources=resources, signature=signature, since=now)
    if snapshot.paused:
        return Fit(fits=False, message=f"Not now: {snapshot.paused}.")
    state = finished_round(snapshot, now)
    if not (start := state.try_last(job)):
        return Fit(fits=False, message=f"Not now: {reason_for(job, state)}.")
    what = f"{format_size(resources.mem_mib)} is" if resources.mem_mib else "Everything is"
    # Scripts put these in CUDA_VISIBLE_DEVICES, so after a GPU has vanished they must be the driver's new ones.
    names = {card.index: card.cuda_name or "" for card in snapshot.cards}
    indices = tuple(int(names[number]) if names[number].isdigit() else number for number in start.gpus)
    return Fit(fits=True, gpus=indices, message=f"{what} free on {name_gpus(start.gpus)}.")
